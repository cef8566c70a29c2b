//! The headers that the kernels of all modules share.

use fbgemm_codegen::{AT_RUN_TIME, header};
use fbgemm_core::DType;

header!("prelude.cuh", types(DType), constants(AT_RUN_TIME));
header!("tma.cuh", types(crate::hopper::TensorMap));
header!("arrival.cuh");
header!("cp_async.cuh");
header!("hopper.cuh");
header!("lanes.cuh");
header!("mbarrier.cuh");
header!("mma.cuh");
header!("pdl.cuh");
header!("platform_cuda.cuh");
header!("platform_hip.cuh");
header!("random.cuh");
header!("scan.cuh");
header!("tasks.cuh");
header!("vec128.cuh");
header!("vectors.cuh");
header!("wgmma.cuh");
