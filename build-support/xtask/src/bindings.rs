//! Regenerates the `-sys` crates in `third_party/`.

use anyhow::Result;
use std::path::PathBuf;

/// Where the headers are. `third_party/README.md` says how to get them.
#[derive(clap::Args)]
pub struct Options {
    /// The folder that holds hip/hip_runtime_api.h, from ROCm 6 or later
    #[arg(long)]
    hip: Option<PathBuf>,
    /// The folder that holds hip/hiprtc.h
    #[arg(long)]
    hiprtc: Option<PathBuf>,
    /// The include folder of torch 2.11
    #[arg(long)]
    torch: Option<PathBuf>,
}

#[cfg(not(feature = "bindgen"))]
pub fn run(_: Options) -> Result<()> {
    crate::shell::xtask_with("bindgen", std::env::args_os().skip(1))
}

#[cfg(feature = "bindgen")]
pub fn run(options: Options) -> Result<()> {
    const HIP: &str = "hip(Get(Device|DeviceCount|DevicePropertiesR0600|ErrorName|LastError)|SetDevice|RuntimeGetVersion|\
        (Malloc|Free)(Async)?|Host(Malloc|Free|GetDevicePointer)|Mem(cpy|set)Async|MemPoolSetAttribute|\
        DeviceGet(DefaultMemPool|StreamPriorityRange)|Stream(CreateWithPriority|IsCapturing|Synchronize|WaitEvent)|\
        Event(CreateWithFlags|Record)|Module(LoadData|GetFunction|LaunchKernel)|ThreadExchangeStreamCaptureMode)";
    const HIP_FLAGS: &str = "hip(HostMalloc(Mapped|Coherent)|StreamNonBlocking|EventDisableTiming)";
    const HIPRTC: &str = "hiprtc(Version|(Create|Compile|Destroy)Program|Get(ProgramLog|Code)(Size)?)";
    const TORCH: &str = "aoti_torch_(abi_version|check|copy_|zero_|library_(init_(impl|fragment)|def)|delete_tensor_object|is_defined|\
        empty_strided|new_(tensor_handle|uninitialized_tensor)|_reinterpret_tensor|get_current_device_index|\
        get_(data_ptr|dim|sizes|strides|dtype|device_type|device_index|layout|storage_(offset|size))|layout_strided|device_type_(cpu|cuda)|\
        dtype_(float(8_e4m3fn|8_e5m2|16|32|64)|bfloat16|int(8|16|32|64)|uint8|bool|element_size))|\
        torch_(dtype_float(8_e8m0fnu|4_e2m1fn_x2)|library_impl|parallel_for|get_num_threads|call_dispatcher|new_list_reserve_size|\
        from_blob|list_(size|get_item|push_back)|delete_(list|string)|string_(c_str|length))";
    const TORCH_ATEN: &str = "aoti_torch_aten_fill__Scalar";
    const TORCH_CUDA: &str = "aoti_torch_get_current_cuda_stream";

    let torch_shim = "torch/csrc/stable/c/shim.h";
    let aten_shim = "torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h";
    let modules = [
        (&options.hip, "hip/hip_runtime_api.h", "Hip", HIP, "hip-sys/src/runtime.rs"),
        (&options.hiprtc, "hip/hiprtc.h", "HipRtc", HIPRTC, "hip-sys/src/rtc.rs"),
        (&options.torch, torch_shim, "Shim", TORCH, "torch-sys/src/shim.rs"),
        (&options.torch, aten_shim, "AtenShim", TORCH_ATEN, "torch-sys/src/aten.rs"),
        (&options.torch, torch_shim, "CudaShim", TORCH_CUDA, "torch-sys/src/cuda.rs"),
    ];
    for (folder, header, library, functions, file) in modules {
        let Some(folder) = folder else { continue };
        let mut builder = bindgen::builder()
            .header(folder.join(header).to_string_lossy())
            .clang_args(["-xc++", "-std=c++17", "-D__HIP_PLATFORM_AMD__", "-DUSE_CUDA"])
            .clang_arg(format!("-I{}", folder.display()))
            .allowlist_function(functions)
            .dynamic_library_name(library)
            .dynamic_link_require_all(true)
            .prepend_enum_name(false)
            .generate_comments(false)
            .layout_tests(false)
            // C++ exceptions pass through the call that raises them, and through the kernels that make that call.
            .override_abi(bindgen::Abi::CUnwind, "aoti_torch_check|fn_?");
        if library == "Hip" {
            builder = builder.allowlist_var(HIP_FLAGS);
        }
        builder.generate()?.write_to_file(crate::shell::root().join("third_party").join(file))?;
    }
    Ok(())
}
