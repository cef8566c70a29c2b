//! Work on streams of the user's choice.

use fbgemm::inference::{Batch, EmbeddingBags, Plan, RowType};
use fbgemm::{Context, DType, ErrorKind, Stream, View};
use fbgemm_testkit::{Suite, assert_error};

pub fn add(suite: &mut Suite) {
    suite.on_gpus("lookups_on_other_streams_see_whole_updates_in_order", lookups);
    suite.on_real_gpus("a_stream_waits_for_the_one_that_it_is_ordered_after", ordered);
    suite.once("the_cpu_has_no_stream", || {
        assert_error(Stream::new(&Context::cpu()), ErrorKind::InvalidArgument, &["`context`", "on a GPU"]);
    });
}

fn on_new_stream(context: &Context) -> Context {
    let stream = Stream::from_raw(Stream::new(context).unwrap().as_raw());
    // SAFETY: the stream is never destroyed, and the tests order it against the others.
    let own = unsafe { stream.context(context) }.unwrap();
    assert!(Stream::of(&own) == stream && stream != Stream::of(context));
    own
}

fn lookups(context: &Context) {
    const DIM: usize = 64;
    const VERSIONS: usize = 20;
    let plan = Plan::builder().table(8, DIM, RowType::F32).build().unwrap();
    let bags = EmbeddingBags::zeros(&on_new_stream(context), plan).unwrap().with_table_names(["only"]).unwrap();
    let update = |version: usize| {
        let values = [version as f32; 2 * DIM];
        let values = bags.context().copy(View::from(&values).reshape(&[2, DIM]).unwrap()).unwrap();
        bags.update(0, &[0, 7], &values).unwrap();
    };
    let version_in = |own: &Context| {
        let indices = own.copy(&[0, 7]).unwrap();
        let offsets = own.copy(&[0, 1, 2]).unwrap();
        let output = bags.lookup_table_in(own, "only", &Batch::new(&indices, &offsets)).unwrap();
        let output = own.to_vec::<f32>(&output).unwrap();
        assert!(output.iter().all(|&value| value == output[0]), "{output:?}");
        output[0] as usize
    };
    let [beside, after] = [(); 2].map(|()| on_new_stream(context));
    std::thread::scope(|scope| {
        scope.spawn(|| assert!((0..VERSIONS).map(|_| version_in(&beside)).is_sorted()));
        for version in 1..=VERSIONS {
            update(version);
            assert_eq!(version_in(&after), version);
        }
    });
    let elsewhere = bags.lookup_in(&Context::cpu(), &Batch::new(&[0], &[0, 1]));
    assert_error(elsewhere, ErrorKind::InvalidArgument, &["`context`", "cpu"]);
}

/// The first stream is kept busy, so the second would read zeros if it did not wait.
fn ordered(context: &Context) {
    let [first, second] = [(); 2].map(|()| on_new_stream(context));
    let ones = first.copy(&[1.0f32; 4]).unwrap();
    let mut shared = first.zeros(DType::F32, &[4]).unwrap();
    let [large, mut other] = [(); 2].map(|()| first.zeros(DType::U8, &[1 << 28]).unwrap());
    first.check().unwrap();
    for _ in 0..200 {
        first.copy_into(&large, &mut other).unwrap();
    }
    first.copy_into(&ones, &mut shared).unwrap();
    Stream::order(&first, &second).unwrap();
    assert_eq!(second.to_vec::<f32>(&shared).unwrap(), [1.0; 4]);
}
