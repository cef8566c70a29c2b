use fbgemm_core::{Context, DType, Device, ErrorKind, View};
use fbgemm_gpu::Stream;
use fbgemm_testkit::{Suite, assert_error, floats, to_f64};

pub fn add(suite: &mut Suite) {
    suite.on_devices("strided_views_copy_in_row_major_order", |context| {
        let values: Vec<f64> = (0..60).map(f64::from).collect();
        let expected: Vec<_> = (0..3).flat_map(|a| (1..3).map(move |b| f64::from(a * 20 + b * 5 + 4))).collect();
        for dtype in [DType::F32, DType::F16] {
            for home in [context, &Context::cpu()] {
                let tensor = floats(home, dtype, &values);
                let view = tensor.view().reshape(&[3, 4, 5]).unwrap().narrow(1, 1, 2).unwrap().narrow(2, 4, 1).unwrap();
                assert_eq!(to_f64(context, view), expected);
                let copy = context.copy(view).unwrap();
                assert_eq!((copy.shape(), copy.device()), (&[3, 2, 1][..], context.device()));
                assert_eq!(to_f64(context, &copy), expected);
            }
        }
    });
    suite.on_devices("impossible_sizes_are_errors", |context| {
        assert_error(context.zeros(DType::F32, &[1 << 50]), ErrorKind::OutOfMemory, &["cannot allocate"]);
        assert_error(context.zeros(DType::F32, &[1 << 40, 1 << 40]), ErrorKind::OutOfMemory, &["address space"]);
        assert_eq!(to_f64(context, &context.zeros(DType::F32, &[3]).unwrap()), [0.0; 3]);
    });
    suite.on_gpus("device_memory_is_refused_on_the_host", |context| {
        let tensor = context.copy(&[1i32, 2]).unwrap();
        assert_ne!(tensor.device(), Device::Cpu);
        assert_error(tensor.view().as_slice::<i32>(), ErrorKind::InvalidArgument, &["on the cpu"]);
        assert_error(Context::cpu().to_vec::<i32>(&tensor), ErrorKind::InvalidArgument, &["copy", "`from`"]);
    });
    suite.on_gpus("uploads_span_several_launches", |context| {
        let words: Vec<i32> = (0..2500).collect();
        let copy = Stream::run(context, |stream| stream.upload(&words)).unwrap();
        assert_eq!(context.to_vec::<u8>(&copy).unwrap(), View::from(&words).as_bytes().unwrap());
    });
    let missing = [
        ("no-cuda", fbgemm_gpu::cuda::open as fn(_) -> _, "NVIDIA driver"),
        ("no-rocm", fbgemm_gpu::hip::open, "ROCm 6"),
    ];
    for (name, open, advice) in missing {
        suite.once(&format!("{name}_device_says_what_to_install"), move || {
            assert_error(open(999), ErrorKind::Unavailable, &[advice]);
        });
    }
}
