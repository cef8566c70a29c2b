//! A training process that has too little memory, is killed, or runs out of disk. This program is also that process.

use fastrand::Rng;
use fbgemm_cache::{StoredBags, StoredBagsBuilder};
use fbgemm_core::{Context, DType, Result, Tensor};
use fbgemm_tbe_common::{Batch, Plan};
use fbgemm_tbe_training_backward::{Algorithm, Slot};
use fbgemm_testkit::Suite;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

const CHILD: &str = "FBGEMM_RS_TRAIN_IN";
const DIM: usize = 256;
const LOOKUPS: usize = 512;

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Tables of four times `limit` bytes.
fn builder(limit: usize) -> StoredBagsBuilder {
    let plan = Plan::builder().table(rows(limit), DIM).build().unwrap();
    StoredBags::builder(plan).optimizer(Algorithm::RowwiseAdagrad).learning_rate(0.1)
}

fn rows(limit: usize) -> usize {
    4 * limit / (4 * DIM)
}

/// The steps that go through the whole table in order. Later ones take rows at random.
fn first_pass(limit: usize) -> u64 {
    rows(limit).div_ceil(LOOKUPS) as u64
}

fn train(bags: &mut StoredBags, step: u64) -> Result<()> {
    let rows = bags.plan().rows();
    let mut rng = Rng::with_seed(step);
    let row =
        |at: usize| Some(step as usize * LOOKUPS + at).filter(|&row| row < rows).unwrap_or_else(|| rng.usize(..rows));
    let indices: Vec<_> = (0..LOOKUPS).map(row).map(|row| row as i64).collect();
    let offsets: Vec<_> = (0..=LOOKUPS as i64).step_by(4).collect();
    let (output, pending) = bags.forward(&Batch::new(&indices, &offsets))?;
    bags.backward(pending, &output)
}

fn steps_done(bags: &StoredBags) -> u64 {
    bags.attachment().try_into().map_or(0, u64::from_le_bytes)
}

/// Trains without end, and prints the step and the peak of its memory after each checkpoint.
pub fn run_if_child() {
    let Some(folder) = std::env::var_os(CHILD) else { return };
    let limit = setting("LIMIT", 0);
    let file_bytes = setting("FILE_BYTES", 0);
    // SAFETY: the calls read only the limits that they are given.
    unsafe {
        let set = |which, bytes| libc::setrlimit(which, &libc::rlimit { rlim_cur: bytes as _, rlim_max: bytes as _ });
        assert_eq!(set(libc::RLIMIT_DATA, limit), 0);
        assert_eq!(if file_bytes > 0 { set(libc::RLIMIT_FSIZE, file_bytes) } else { 0 }, 0);
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }
    let context = Context::cpu().with_threads(1).unwrap();
    let mut bags = builder(limit).memory(limit / 4).open(&context, folder).unwrap();
    println!("open");
    let error = (steps_done(&bags)..).try_for_each(|step| {
        train(&mut bags, step)?;
        // Some of the gaps are long enough for rows to go to the disk between checkpoints.
        if [0, 1, 3, 19].contains(&(step % 20)) {
            bags.checkpoint(&(step + 1).to_le_bytes())?;
            let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
            let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or("0 kB");
            println!("{} {}", step + 1, peak.trim());
        }
        Result::<()>::Ok(())
    });
    println!("error {}; then {}", error.unwrap_err(), train(&mut bags, 0).unwrap_err());
    std::process::exit(0);
}

fn spawn(folder: &Path, limit: usize, file_bytes: u64) -> (Child, impl Iterator<Item = String> + use<>) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.env(CHILD, folder).env("LIMIT", limit.to_string()).env("FILE_BYTES", file_bytes.to_string());
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(|line| line.unwrap());
    (child, lines)
}

/// The step and the peak memory in a line of the child's.
fn report(line: &str) -> Option<(u64, usize)> {
    let mut words = line.split(' ');
    Some((words.next()?.parse().ok()?, words.next()?.parse::<usize>().ok()? << 10))
}

/// The same training in memory, without a break.
struct Twin {
    bags: StoredBags,
    steps: u64,
    limit: usize,
}

impl Twin {
    fn new(limit: usize) -> Self {
        Self { bags: builder(limit).memory(8 * limit).in_memory(&Context::cpu()).unwrap(), steps: 0, limit }
    }

    /// The folder must hold exactly a checkpoint, and none before the one that was last reported.
    fn check(&mut self, folder: &Path, reported: u64) {
        let mut found = builder(self.limit).memory(self.limit).open(&Context::cpu(), folder).unwrap();
        let steps = steps_done(&found);
        assert!(steps >= reported.max(self.steps), "the checkpoint of step {reported} was lost, for that of {steps}");
        (self.steps..steps).for_each(|step| train(&mut self.bags, step).unwrap());
        self.steps = steps;
        assert_eq!(found.row_count(0).unwrap(), self.bags.row_count(0).unwrap());
        for ids in (0..rows(self.limit) as i64).collect::<Vec<_>>().chunks(2048) {
            for slot in [None, Some(Slot::Momentum1)] {
                let [found, expected]: [Tensor; 2] =
                    [&mut found, &mut self.bags].map(|bags| bags.read(0, slot, ids).unwrap());
                assert_eq!(found.dtype(), DType::F32);
                assert!(found.view().as_bytes().unwrap() == expected.view().as_bytes().unwrap(), "at step {steps}");
            }
        }
    }
}

fn survives_kills() {
    let kills = setting("FBGEMM_RS_KILLS", 4);
    // The resident bytes include this program's code, which is about 8 MiB.
    let limit = setting("FBGEMM_RS_KILL_LIMIT", 24) << 20;
    let folder = tempfile::tempdir().unwrap();
    let mut twin = Twin::new(limit);
    let mut rng = Rng::new();
    let mut peak = 0;
    for kill in 0..kills {
        let (mut child, mut lines) = spawn(folder.path(), limit, 0);
        let mut reports = Vec::new();
        // The first kill may come while the folder is being made, and the second comes once it holds the whole table.
        while kill == 1 && reports.last().is_none_or(|&(step, _)| step < first_pass(limit) + 20) {
            reports.extend(report(&lines.next().expect("the child has died")));
        }
        std::thread::sleep(Duration::from_micros(rng.u64(..if kill % 5 == 0 { 30_000 } else { 600_000 })));
        child.kill().unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL), "the child has died by itself");
        reports.extend(lines.filter_map(|line| report(&line)));
        peak = reports.iter().fold(peak, |peak, report| peak.max(report.1));
        twin.check(folder.path(), reports.last().map_or(0, |report| report.0));
    }
    println!("{kills} kills in {} steps, with at most {peak} of {limit} bytes resident", twin.steps);
    assert!(peak <= limit);
}

pub fn add(suite: &mut Suite) {
    // Under an emulator of another processor, this program cannot start itself.
    let native =
        || Command::new(std::env::current_exe().unwrap()).arg("--help").output().is_ok_and(|out| out.status.success());
    suite.given("host", native, "survives_kills", survives_kills);
    suite.given("host", native, "a_full_disk_loses_no_checkpoint", || {
        let folder = tempfile::tempdir().unwrap();
        let limit = 16 << 20;
        let (mut child, lines) = spawn(folder.path(), limit, 2 << 20);
        let lines: Vec<_> = lines.collect();
        let error = &lines[lines.len() - 1];
        let reported = report(&lines[lines.len() - 2]).unwrap().0;
        assert!(child.wait().unwrap().success());
        assert!(error.contains("keeps its last checkpoint") && error.contains("has failed before"), "{error}");
        let mut twin = Twin::new(limit);
        twin.check(folder.path(), reported);
        assert_eq!(twin.steps, reported);
    });
}
