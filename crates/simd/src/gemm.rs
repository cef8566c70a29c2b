//! A GEMM on the calling thread. The `gemm` crate multiplies `f32`, so 16-bit operands are widened first.

use crate::convert::Convert;
use crate::dispatch;
use fbgemm_core::{Context, DType};

/// Where a matrix of F32, F16 or BF16 lies. Nothing is read or written before an `unsafe` call.
#[derive(Clone, Copy)]
pub struct Matrix {
    data: *mut u8,
    dtype: DType,
    /// The rows and columns as they are stored, which are the matrix's columns and rows if it is `transposed`.
    stored_rows: usize,
    stored_columns: usize,
    /// The elements from one stored row to the next.
    pitch: usize,
    transposed: bool,
}

impl Matrix {
    /// `pitch` counts the elements from one row to the next.
    pub fn row_major(data: *const u8, dtype: DType, rows: usize, columns: usize, pitch: usize) -> Self {
        Self { data: data.cast_mut(), dtype, stored_rows: rows, stored_columns: columns, pitch, transposed: false }
    }

    pub fn transposed(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    /// The address of a stored row.
    pub fn row(self, row: usize) -> *mut u8 {
        self.data.wrapping_add(row * self.pitch * self.dtype.size())
    }

    /// Room for this matrix's elements as `f32`: the matrix itself if it has that type, and else `buffer`.
    pub fn as_f32(self, buffer: &mut Vec<f32>) -> Self {
        if self.dtype == DType::F32 {
            return self;
        }
        buffer.resize(buffer.len().max(self.stored_rows * self.stored_columns), 0.0);
        Self { data: buffer.as_mut_ptr().cast(), dtype: DType::F32, pitch: self.stored_columns, ..self }
    }

    /// Converts the elements to those of `to`, unless that is this very matrix.
    ///
    /// # Safety
    /// Both must be valid and stored in one shape, one must be of F32, and nothing else may be using `to`.
    pub unsafe fn store(self, context: &Context, to: Self) {
        if self.data == to.data {
            return;
        }
        let convert = Convert {
            from: self.data,
            from_type: self.dtype,
            from_pitch: self.pitch,
            to: to.data,
            to_type: to.dtype,
            to_pitch: to.pitch,
            rows: self.stored_rows,
            columns: self.stored_columns,
        };
        dispatch(context, convert);
    }

    fn columns(self) -> usize {
        if self.transposed { self.stored_rows } else { self.stored_columns }
    }

    fn row_stride(self) -> isize {
        if self.transposed { 1 } else { self.pitch as isize }
    }

    fn column_stride(self) -> isize {
        self.transposed().row_stride()
    }
}

/// The buffers for widened operands, which one thread's calls share.
#[derive(Default)]
pub struct Gemm {
    a: Vec<f32>,
    b: Vec<f32>,
}

impl Gemm {
    /// `c = a * b`, or `c += a * b` if `accumulate`.
    ///
    /// # Safety
    /// `a`, `b` and `c` must be valid matrices of M by K, K by N and M by N. `c` must be of F32, and nothing else may be
    /// using it.
    pub unsafe fn multiply(&mut self, context: &Context, a: Matrix, b: Matrix, c: Matrix, accumulate: bool) {
        let m = c.transposed().columns();
        let n = c.columns();
        let k = a.columns();
        let wide_a = a.as_f32(&mut self.a);
        let wide_b = b.as_f32(&mut self.b);
        // SAFETY: the caller's promise, and each widened operand is the operand itself or a buffer of its shape.
        unsafe {
            a.store(context, wide_a);
            b.store(context, wide_b);
            // The library is fastest on a column-major result, so it computes the transpose of `c` from the others'.
            #[rustfmt::skip]
            gemm_f32::gemm::f32::get_gemm_fn()(
                n, m, k,
                c.data.cast(), c.row_stride(), c.column_stride(), accumulate,
                wide_b.data.cast(), wide_b.row_stride(), wide_b.column_stride(),
                wide_a.data.cast(), wide_a.row_stride(), wide_a.column_stride(),
                1.0, 1.0, false, false, false, gemm_common::Parallelism::None,
            );
        }
    }
}
