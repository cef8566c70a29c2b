//! Regroups the features of several matrices into other matrices.

use crate::columns::{self, Mode, Pieces, TABLE_COLUMNS, TableRow};
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator};
use std::collections::HashMap;

/// Where the named features of some matrices go in others.
#[derive(Clone, Debug)]
pub struct Regrouping {
    table: Vec<TableRow>,
    input_widths: Vec<usize>,
    output_widths: Vec<usize>,
}

/// Where a feature lies in the inputs, and the rows of the table that copy it.
struct Feature {
    input: usize,
    column: usize,
    width: usize,
    rows: Vec<usize>,
}

impl Regrouping {
    /// `features` has the name and width of each feature of each input, and `groups` the names for each output.
    ///
    /// A feature may appear several times or not at all. Of two features with one name, the first counts.
    ///
    /// # Errors
    /// If a group names no feature, or the inputs or the outputs have over 2^31 - 1 columns in all.
    pub fn new<S: AsRef<str>>(features: &[Vec<(S, usize)>], groups: &[Vec<S>]) -> Result<Self> {
        validate::named("kt_regroup_arguments", || {
            columns::check_widths("lengths", features.iter().flatten().map(|(_, width)| *width))?;
            let mut known = HashMap::new();
            let mut input_widths = vec![0; features.len()];
            for (input, features) in features.iter().enumerate() {
                for (name, width) in features {
                    let feature = Feature { input, column: input_widths[input], width: *width, rows: Vec::new() };
                    known.entry(name.as_ref()).or_insert(feature);
                    input_widths[input] += width;
                }
            }
            let mut table = Vec::new();
            let mut output_widths = vec![0; groups.len()];
            for (output, names) in groups.iter().enumerate() {
                for name in names.iter().map(S::as_ref) {
                    let unknown = || {
                        Error::bad_argument("groups", format_args!("`groups` names {name:?}, which is not in `keys`"))
                    };
                    let feature = known.get_mut(name).ok_or_else(unknown)?;
                    feature.rows.push(table.len());
                    table.push(TableRow {
                        input: feature.input,
                        output,
                        input_column: feature.column,
                        output_column: output_widths[output],
                        width: feature.width,
                        next: 0,
                    });
                    output_widths[output] += feature.width;
                }
            }
            columns::check_widths("groups", output_widths.iter().copied())?;
            for feature in known.values().filter(|feature| feature.rows.len() > 1) {
                for (i, &row) in feature.rows.iter().enumerate() {
                    let next = feature.rows.get(i + 1).map_or(table.len(), |next| *next) as i32;
                    table[row].next = if i == 0 { next } else { -next };
                }
            }
            Ok(Self { table, input_widths, output_widths })
        })
    }

    /// The columns of each input.
    pub fn input_widths(&self) -> &[usize] {
        &self.input_widths
    }

    /// The columns of each output.
    pub fn output_widths(&self) -> &[usize] {
        &self.output_widths
    }

    /// The table for [`regroup_by_table`] on the context's device, as `i32`. This does not wait for a GPU.
    ///
    /// Its last column links the rows of a repeated feature, as FBGEMM's does: the next such row from the first, and
    /// its negative from the others, where the last names the row after the table.
    pub fn table(&self, context: &Context) -> Result<Tensor> {
        columns::upload_table(context, &self.table)
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl Regrouping {
    /// The widths of the inputs and those of the outputs on the context's device, as `i32`.
    pub fn shapes(&self, context: &Context) -> Result<(Tensor, Tensor)> {
        let upload = |widths: &[usize]| {
            crate::upload(context, &widths.iter().map(|&width| width as i32).collect::<Vec<_>>(), &[widths.len()])
        };
        Ok((upload(&self.input_widths)?, upload(&self.output_widths)?))
    }
}

fn table<'a>(op: &Operator<'_>, permutes: View<'a>) -> Result<Pieces<'a>> {
    let [rows, _] = validate::axes("permutes", &permutes)?;
    validate::shape("permutes", &permutes, &[rows, TABLE_COLUMNS])?;
    Ints::new(op, "permutes", permutes).map(Pieces::Table)
}

/// Matrices of `out_lengths` columns, made of pieces of `pooled_embs`, which have one type and one number of rows.
///
/// Each row of `permutes` is a piece: its input, its output, its first column in each, its width, and a number that is
/// ignored. Columns that no piece covers are zero, and those that several cover are unspecified.
///
/// # Errors
/// If a piece lies outside its input or output. The message counts positions in `permutes` row by row.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_layout::regroup_by_table;
///
/// let context = Context::cpu();
/// // Column 1 of input 0 goes to column 0 of output 0.
/// let table = View::from(&[0, 0, 1, 0, 1, 0]).reshape(&[1, 6])?;
/// let outputs = regroup_by_table(&context, &[View::from(&[1.0f32, 2.0]).reshape(&[1, 2])?], table, &[2])?;
/// assert_eq!(context.to_vec::<f32>(&outputs[0])?, [2.0, 0.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "permute_multi_embedding")]
pub fn regroup_by_table<'a>(
    context: &Context,
    pooled_embs: &[View<'_>],
    permutes: impl Into<View<'a>>,
    out_lengths: &[usize],
) -> Result<Vec<Tensor>> {
    let permutes = permutes.into();
    Operator::run(context, "permute_multi_embedding", |op| {
        columns::fill(op, "pooled_embs", pooled_embs, &table(op, permutes)?, Mode::Copy, out_lengths)
    })
}

/// The gradients of [`regroup_by_table`] for inputs of `in_lengths` columns, from those of its results.
///
/// # Errors
/// As for that function, and if the gradients' type has no arithmetic.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_layout::{Regrouping, regroup_by_table_backward};
///
/// let context = Context::cpu();
/// let regrouping = Regrouping::new(&[vec![("age", 1), ("town", 1)]], &[vec!["town", "town"]])?;
/// let table = regrouping.table(&context)?;
/// let gradient = View::from(&[1.0f32, 2.0]).reshape(&[1, 2])?;
/// let gradients = regroup_by_table_backward(&context, &[gradient], &table, regrouping.input_widths())?;
/// assert_eq!(context.to_vec::<f32>(&gradients[0])?, [0.0, 3.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "permute_multi_embedding_backward")]
pub fn regroup_by_table_backward<'a>(
    context: &Context,
    gradients: &[View<'_>],
    permutes: impl Into<View<'a>>,
    in_lengths: &[usize],
) -> Result<Vec<Tensor>> {
    let permutes = permutes.into();
    Operator::run(context, "permute_multi_embedding_backward", |op| {
        columns::fill(op, "gradients", gradients, &table(op, permutes)?, Mode::Backward, in_lengths)
    })
}

/// [`regroup_by_table`] with the table of a [`Regrouping`].
///
/// # Errors
/// If `pooled_embs` do not have its input widths.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_layout::{Regrouping, regroup};
///
/// let context = Context::cpu();
/// let regrouping = Regrouping::new(&[vec![("age", 1), ("town", 2)]], &[vec!["town"], vec!["age"]])?;
/// let groups = regroup(&context, &[View::from(&[1.0f32, 2.0, 3.0]).reshape(&[1, 3])?], &regrouping)?;
/// assert_eq!(context.to_vec::<f32>(&groups[0])?, [2.0, 3.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "regroup_keyed_tensor")]
pub fn regroup(context: &Context, pooled_embs: &[View<'_>], regrouping: &Regrouping) -> Result<Vec<Tensor>> {
    Operator::run(context, "regroup_keyed_tensor", |op| {
        columns::common_rows(op, "pooled_embs", pooled_embs)?;
        let widths: Vec<_> = pooled_embs.iter().map(|matrix| matrix.shape()[1]).collect();
        let expected = regrouping.input_widths();
        if widths != expected {
            let sentence = format_args!("`pooled_embs` must have the widths {expected:?}, but have {widths:?}");
            return Err(Error::bad_argument("pooled_embs", sentence));
        }
        let pieces = Pieces::uploaded(op, &regrouping.table)?;
        columns::fill(op, "pooled_embs", pooled_embs, &pieces, Mode::Copy, regrouping.output_widths())
    })
}
