//! The tensors of a training run, and one step of it beside the reference.

use crate::reference::Values;
use fbgemm_core::{Context, DType, Result, Tensor, View};
use fbgemm_tbe_common::{Batch, Plan, Saved};
use fbgemm_tbe_training_backward::{Optimizer, Slot, State, advance, backward, decayed_weights};
use fbgemm_tbe_training_forward::{Options, forward};
use fbgemm_testkit::tables::{decode_tables, encode_tables, steps};
use fbgemm_testkit::tbe::Case;
use fbgemm_testkit::{assert_close, floats, to_f64, unit};
use std::collections::BTreeMap;

pub const RATE: f64 = 0.125;

pub struct Trainer<'a> {
    pub context: &'a Context,
    pub optimizer: Optimizer,
    pub tables: Tensor,
    plan: Plan,
    slots: Vec<Tensor>,
    rate: Tensor,
    rounding: Tensor,
    step: Tensor,
}

impl<'a> Trainer<'a> {
    pub fn new(context: &'a Context, plan: &Plan, optimizer: Optimizer, tables: Tensor) -> Self {
        let slot =
            |&slot| context.zeros(optimizer.slot_dtype(slot), &[optimizer.slot_len(slot, plan).unwrap_or(0)]).unwrap();
        let rounding = context.copy(&[7i64, 0]).unwrap();
        let step = context.copy(&[0i64]).unwrap();
        let slots = Slot::ALL.iter().map(slot).collect();
        let rate = floats(context, DType::F32, &[RATE]);
        Self { context, optimizer, tables, plan: plan.to_builder().build().unwrap(), slots, rate, rounding, step }
    }

    pub fn for_case(context: &'a Context, case: &Case, optimizer: Optimizer) -> Self {
        Self::new(context, &case.plan, optimizer, encode_tables(context, &case.plan, &case.tables))
    }

    fn state_and_step(&mut self) -> (State<'_>, &mut Tensor) {
        let state = State::new(&mut self.tables, &self.rate).with_rounding(&mut self.rounding);
        (
            Slot::ALL.iter().zip(&mut self.slots).fold(state, |state, (&slot, values)| state.with_slot(slot, values)),
            &mut self.step,
        )
    }

    pub fn state(&mut self) -> State<'_> {
        self.state_and_step().0
    }

    pub fn values(&self) -> Values {
        let tables = decode_tables(self.context, &self.plan, &self.tables);
        let step = to_f64(self.context, &self.step)[0] as i64;
        Values { tables, slots: std::array::from_fn(|i| to_f64(self.context, &self.slots[i])), step }
    }

    pub fn forward(&mut self, plan: &Plan, batch: &Batch<'_>) -> Result<(Tensor, Saved<'static>)> {
        let context = self.context;
        let optimizer = self.optimizer;
        let (state, step) = self.state_and_step();
        advance(context, plan, &optimizer, state, step, true)?;
        let decay = |_| {
            decayed_weights(context, plan, &optimizer, batch, self.slots[2].view(), self.rate.view(), self.step.view())
        };
        let decayed = optimizer.global_decay.map(decay).transpose()?;
        let options = Options::new().with_step(&self.step);
        let options = if let Some(weights) = &decayed { options.with_read_weights(weights) } else { options };
        forward(context, plan, &self.tables, batch, options)
    }

    pub fn backward(&mut self, plan: &Plan, saved: &Saved<'_>, gradient: View<'_>) -> Result<()> {
        let context = self.context;
        let optimizer = self.optimizer;
        backward(context, plan, &optimizer, self.state(), saved, gradient)
    }

    /// Takes a step on the case's batch with a random gradient. Each part is checked from the values before it.
    pub fn checked_step(&mut self, case: &mut Case) {
        let mut expected = self.values();
        expected.advance(&case.plan, &self.optimizer);
        let (output, saved) = self.forward(&case.plan, &case.inputs(self.context).batch()).unwrap();
        let before = self.assert_values(case, &expected);

        case.tables = before.tables.clone();
        let rows: BTreeMap<_, _> =
            case.uses().iter().map(|used| (used.key, used.element..used.element + used.dim)).collect();
        for (key, row) in rows {
            case.tables[row].iter_mut().for_each(|value| *value *= before.missed_decay(&self.optimizer, RATE, key));
        }
        case.assert_output(&to_f64(self.context, &output));

        let gradient = case.random(output.view().len(), output.dtype());
        let on_device = floats(self.context, output.dtype(), &gradient);
        self.backward(&case.plan, &saved, on_device.view().reshape(output.shape()).unwrap()).unwrap();
        let limit = self.optimizer.max_gradient.map_or(f64::INFINITY, f64::from);
        let mut sums = BTreeMap::new();
        case.add_row_gradients(&gradient.iter().map(|value| value.clamp(-limit, limit)).collect::<Vec<_>>(), &mut sums);
        self.assert_update(case, before, &sums);
    }

    /// The rows in `sums` must have had one update since `before`, and all else must be as it was, bit for bit.
    #[track_caller]
    pub fn assert_update(&self, case: &Case, before: Values, sums: &BTreeMap<(usize, usize), Vec<f64>>) {
        let mut expected = before.clone();
        sums.iter().for_each(|(&row, sum)| expected.update(&self.optimizer, RATE, row, sum));
        let mut found = self.assert_values(case, &expected);
        for (&(_, element), sum) in sums {
            found.tables[element..][..sum.len()].copy_from_slice(&before.tables[element..][..sum.len()]);
        }
        assert!(found.tables == before.tables, "an untouched row has changed");
    }

    #[track_caller]
    fn assert_values(&self, case: &Case, expected: &Values) -> Values {
        let found = self.values();
        let what = format!("{:?} {:?} step {}", case.spec, self.optimizer, expected.step);
        let share = if self.optimizer.stochastic_rounding { 1.0 } else { 0.5 };
        let slot_unit = |slot| match self.optimizer.slot_dtype(slot) {
            DType::F32 => 0.0,
            dtype => unit(dtype),
        };
        // An ensemble's tables are rounded as its average first, which also moves the ends of their range.
        let of_average = if self.optimizer.ensemble.is_some() { slot_unit(Slot::Momentum2) } else { 0.0 };
        assert_eq!(found.tables.len(), expected.tables.len());
        for (i, step) in steps(&self.plan, &expected.tables).into_iter().enumerate() {
            let (found, expected) = (found.tables[i], expected.tables[i]);
            let allowed = share * step * (1.0 + 4.0 * of_average) + (of_average + 1e-5) * expected.abs() + 5e-5;
            assert!((found - expected).abs() <= allowed, "{what}: tables[{i}] is {found}, not {expected}");
        }
        for (i, &slot) in Slot::ALL.iter().enumerate() {
            let relative = share * slot_unit(slot) + 1e-4;
            assert_close(format_args!("{what}: {slot:?}"), &found.slots[i], &expected.slots[i], relative, 2e-5);
        }
        assert_eq!(found.step, expected.step);
        found
    }
}
