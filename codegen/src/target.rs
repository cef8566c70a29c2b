//! GPU architectures.

use std::fmt;
use std::str::FromStr;

/// What a kernel is compiled for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// An NVIDIA compute capability times ten. 90 stands for `sm_90a`, which every Hopper card runs.
    Cuda(u32),
    /// PTX for this capability, which the driver compiles for that card or any later one.
    Ptx(u32),
    /// An AMD processor, such as `gfx942`.
    Hip(String),
    /// The host, with this warp width. For tests only.
    Emulator(u32),
}

impl Target {
    pub fn is_hopper(&self) -> bool {
        *self == Self::Cuda(90)
    }

    /// Whether an image that was built for `built` runs here. NVIDIA's do on later cards of their major version.
    pub(crate) fn runs(&self, built: &str) -> bool {
        match (self, built.parse()) {
            (Self::Cuda(own), Ok(Self::Cuda(built))) => own / 10 == built / 10 && *own >= built,
            (own, built) => built.is_ok_and(|built| built == *own),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cuda(90) => f.write_str("sm_90a"),
            Self::Cuda(capability) => write!(f, "sm_{capability}"),
            Self::Ptx(capability) => write!(f, "compute_{capability}"),
            Self::Hip(processor) => f.write_str(processor),
            Self::Emulator(warp) => write!(f, "emulator{warp}"),
        }
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        if let Some(capability) = name.strip_prefix("compute_").and_then(|rest| rest.parse().ok()) {
            return Ok(Self::Ptx(capability));
        }
        let capability = name.strip_prefix("sm_").and_then(|rest| rest.trim_end_matches('a').parse().ok());
        let processor = name.strip_prefix("gfx").filter(|rest| rest.len() >= 3);
        match (capability, processor) {
            (Some(capability), _) => Ok(Self::Cuda(capability)),
            (_, Some(rest)) if rest.bytes().all(|byte| byte.is_ascii_hexdigit()) => Ok(Self::Hip(name.to_owned())),
            _ => Err(format!("`{name}` is not an architecture such as sm_80, sm_90a or gfx942")),
        }
    }
}
