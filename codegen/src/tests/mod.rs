use crate::{AOT_IMAGES, AotImage, DeviceType, Kernel, Target, Variant, every_combination, header, pairwise};
use std::collections::HashSet;

const THREADS: u32 = 128;
const TILE: usize = 512;

header!("base.cuh", constants(TILE));
header!("middle.cuh", constants(TILE, HALF = 0.5f32));

#[derive(Clone, Copy, DeviceType)]
#[repr(u32)]
enum Mode {
    Sum,
    Mean = 4,
    Max,
}

#[derive(DeviceType)]
#[repr(C)]
struct Inner {
    rows: [[*const f32; 2]; 3],
    mode: Mode,
}

#[derive(DeviceType)]
#[repr(C)]
struct Params {
    inner: *mut Inner,
    r#type: u32,
    #[device(as = "volatile u32")]
    flag: u32,
}

#[derive(Clone, Copy, Kernel)]
#[kernel(file = "top.cu", constants(THREADS, STAGES = self.width + 1))]
#[entry(top(Params), threads = 2 * THREADS)]
struct Top {
    mode: Option<Mode>,
    #[constant(tested = [0, 1, 2], general = 0)]
    width: u32,
    weighted: Option<bool>,
    #[constant(general = true)]
    wide: bool,
}

#[derive(Kernel)]
#[kernel(file = "top.cu", constants(TILE = 7u32))]
struct Clashing;

const PLAIN: Top = Top { mode: Some(Mode::Sum), width: 0, weighted: Some(false), wide: false };

#[linkme::distributed_slice(AOT_IMAGES)]
static AMPERE: AotImage = AotImage { variant: "codegen-top-0-0-0-0", target: "sm_80", image: b"ampere" };
#[linkme::distributed_slice(AOT_IMAGES)]
static AMD: AotImage = AotImage { variant: "codegen-top-0-0-0-0", target: "gfx942", image: b"amd" };

#[test]
fn source_has_each_declaration_and_include_once() {
    let source = Top { mode: Some(Mode::Max), width: 2, weighted: None, wide: true }.variant().source();
    for expected in [
        "#define MODE 5u\n#define WIDTH 2u\n#define WEIGHTED 255u\n#define WIDE 1u\n",
        "namespace Mode {\n[[maybe_unused]] constexpr unsigned Sum = 0;\n",
        "constexpr unsigned Max = 5;\n}",
        "#define FIELDS_OF_Inner float const* rows[3][2]; u32 mode; static constexpr u64 RUST_SIZE = 56;",
        "#define FIELDS_OF_Params Inner* inner; u32 type; volatile u32 flag; static constexpr u64 RUST_SIZE = 16;",
        "#define PARAMS_OF_top Params\n#define THREADS_OF_top 256u\n",
        "constexpr auto STAGES = 3u;",
        "constexpr auto TILE = 512u;",
        "constexpr auto HALF = 5e-1f;",
        "int base;",
        "#line 2 \"middle.cuh\"\nint middle;\n#line 3 \"top.cu\"\nint top;\n",
    ] {
        assert_eq!(source.matches(expected).count(), 1, "{expected} in {source}");
    }
    assert!(!source.contains("#error"), "{source}");
}

#[test]
fn a_name_with_two_meanings_fails_the_compilation() {
    assert!(Clashing.variant().source().contains("#error \"TILE is both 7u and 512u\""));
}

#[test]
fn fallbacks_end_in_the_general_variant() {
    let names: Vec<_> = PLAIN.variant().fallbacks().map(|variant| variant.to_string()).collect();
    assert_eq!(names[..2], ["codegen-top-0-0-0-1", "codegen-top-0-0-255-1"]);
    assert_eq!(PLAIN.variant().fallbacks().last(), Some(PLAIN.variant().template.general()));
}

#[test]
fn cache_key_changes_with_constants_target_and_compiler() {
    let key = |width, arch, compiler| Top { width, ..PLAIN }.variant().cache_key(&Target::Cuda(arch), compiler);
    let keys = HashSet::from([key(0, 80, "1"), key(0, 80, "1"), key(1, 80, "1"), key(0, 90, "1"), key(0, 80, "2")]);
    assert_eq!(keys.len(), 4);
}

#[test]
fn pairwise_list_is_short_and_covers_every_pair() {
    let pairs = |v: &Variant| v.constants().flat_map(|a| v.constants().map(move |b| (a, b))).collect::<Vec<_>>();
    let covered = |variants: &[Variant]| variants.iter().flat_map(pairs).collect::<HashSet<_>>();
    let all = PLAIN.variant().template.tested(every_combination);
    let few = PLAIN.variant().template.tested(pairwise);
    assert_eq!(all.len(), 36);
    assert!(few.len() <= 11, "{few:?}");
    assert_eq!(covered(&few), covered(&all));
}

#[test]
fn aot_images_serve_only_targets_that_run_them() {
    let image = |target: &str| PLAIN.variant().aot_image(&target.parse().unwrap());
    assert_eq!(image("sm_86"), Some(&b"ampere"[..]));
    assert_eq!(image("gfx942"), Some(&b"amd"[..]));
    assert_eq!([image("sm_75"), image("sm_90a"), image("gfx90a")], [None; 3]);
    assert_eq!(PLAIN.variant().template.general().aot_image(&Target::Cuda(80)), None);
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
