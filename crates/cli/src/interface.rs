//! Compares the commands and their flags with the snapshot that `cargo xtask interface` writes.

use clap::{Arg, Command, CommandFactory};

fn describe_argument(argument: &Arg) -> String {
    let mut words =
        vec![argument.get_long().map_or_else(|| format!("<{}>", argument.get_id()), |long| format!("--{long}"))];
    words.extend(argument.get_all_aliases().into_iter().flatten().map(|alias| format!("--{alias}")));
    words.extend(argument.get_short().map(|short| format!("-{short}")));
    if argument.get_action().takes_values() {
        let choices: Vec<_> = argument.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect();
        words.push(if choices.is_empty() { "VALUE".to_owned() } else { choices.join("|") });
        words.extend(argument.get_value_delimiter().map(|delimiter| format!("{delimiter}...")));
        words.extend(argument.get_default_values().iter().map(|value| format!("= {}", value.display())));
    }
    words.extend(argument.is_required_set().then(|| "(required)".to_owned()));
    words.join(" ")
}

fn describe(path: &str, command: &Command) -> String {
    let path = format!("{path}{} ", command.get_name());
    let arguments = command.get_arguments().map(|argument| format!("    {}\n", describe_argument(argument)));
    let commands = command.get_subcommands().map(|command| describe(&path, command));
    [format!("{}\n", path.trim_end())].into_iter().chain(arguments).chain(commands).collect()
}

#[test]
fn the_commands_equal_their_snapshot() {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../../interface/command.txt");
    let found = describe("", &crate::Command::command());
    if std::env::var_os("FBGEMM_RS_REWRITE").is_some() {
        std::fs::write(file, &found).unwrap();
    }
    let kept = std::fs::read_to_string(file).unwrap();
    let first = found.lines().zip(kept.lines()).find(|(found, kept)| found != kept);
    assert!(found == kept, "found and kept differ, first in {first:?}. If that is meant, run `cargo xtask interface`");
}
