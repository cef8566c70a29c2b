use super::*;
use std::collections::HashSet;

static BASE: Source = Source { name: "base.cuh", text: "int base;", includes: &[] };
static MIDDLE: Source = Source { name: "middle.cuh", text: "#include \"base.cuh\"\nint middle;", includes: &[&BASE] };
static FAMILY: Template = Template {
    source: Source {
        name: "top.cu",
        text: "#include \"base.cuh\"\n#include \"middle.cuh\"\nint top;",
        includes: &[&BASE, &MIDDLE],
    },
    entries: &["top"],
    constants: &[
        Constant::new("A", &[0, 1, 2]),
        Constant::new("B", &[0, 1, 2]),
        Constant::new("C", &[0, 1]),
        Constant::new("D", &[0, 1]),
    ],
    hopper_only: false,
    pack: &[
        Packed { kernel: "top-0-0-0-0", target: "sm_80", image: b"ampere" },
        Packed { kernel: "top-0-0-0-0", target: "gfx942", image: b"amd" },
    ],
};

#[test]
fn source_has_constants_and_each_include_once() {
    let source = FAMILY.with(&[2, 1, 0, 1]).source();
    let code: Vec<_> = source.lines().filter(|line| !line.starts_with("#line")).collect();
    let expected =
        ["#define A 2u", "#define B 1u", "#define C 0u", "#define D 1u", "int base;", "int middle;", "int top;"];
    assert_eq!(code, expected);
    assert!(source.ends_with("#line 3 \"top.cu\"\nint top;\n"));
}

#[test]
fn cache_key_changes_with_constants_target_and_compiler() {
    let key = |a, capability, compiler| FAMILY.with(&[a, 0, 0, 0]).cache_key(&Target::Cuda(capability), compiler);
    let keys = HashSet::from([key(0, 80, "1"), key(0, 80, "1"), key(1, 80, "1"), key(0, 90, "1"), key(0, 80, "2")]);
    assert_eq!(keys.len(), 4);
}

#[test]
fn pairwise_list_is_short_and_covers_every_pair() {
    let pairs =
        |kernel: &Kernel| kernel.constants().flat_map(|a| kernel.constants().map(move |b| (a, b))).collect::<Vec<_>>();
    let covered = |kernels: &[Kernel]| kernels.iter().flat_map(pairs).collect::<HashSet<_>>();
    let all = FAMILY.variants(every_combination);
    let few = FAMILY.variants(pairwise);
    assert_eq!(all.len(), 36);
    assert!(few.len() <= 11, "{few:?}");
    assert_eq!(covered(&few), covered(&all));
}

#[test]
fn packed_images_serve_only_targets_that_run_them() {
    let image = |target: &str| FAMILY.with(&[0; 4]).packed(&target.parse().unwrap());
    assert_eq!(image("sm_86"), Some(&b"ampere"[..]));
    assert_eq!(image("gfx942"), Some(&b"amd"[..]));
    assert_eq!([image("sm_75"), image("sm_90a"), image("gfx90a")], [None; 3]);
    assert_eq!(FAMILY.general().packed(&Target::Cuda(80)), None);
}

#[test]
fn target_names_round_trip() {
    for name in ["sm_80", "sm_90a", "sm_100", "gfx90a"] {
        assert_eq!(name.parse::<Target>().unwrap().to_string(), name);
    }
    for name in ["", "sm_", "gfx", "gfx../x", "hopper"] {
        assert!(name.parse::<Target>().is_err(), "{name}");
    }
}
