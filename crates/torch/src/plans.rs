//! Inference plans as operator arguments.
//!
//! Such a plan goes as JSON, since scripted and exported models run where their module never existed. It is built
//! once, and lives while a module owns it. One that has no module stays among the recent ones, and one that a graph has
//! captured stays for good, since the graph uses its tables on the device.

use fbgemm::inference::{Plan, PlanBuilder};
use fbgemm::{Context, Device, Error, Result};
use fbgemm_core::internal::lock;
use fbgemm_gpu::Stream;
use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};

/// The recent plans cost at most this much together. Each costs the bytes of its text, and at least the second number.
const RECENT_COST: usize = 16 << 20;
const LEAST_COST: usize = 16 << 10;

static KNOWN: RwLock<BTreeMap<Arc<str>, Weak<KnownPlan>>> = RwLock::new(BTreeMap::new());
static RECENT: Mutex<Recent> = Mutex::new(Recent { plans: VecDeque::new(), cost: 0 });

pub struct KnownPlan {
    plan: Plan,
    description: Arc<str>,
    is_captured: AtomicBool,
}

impl std::ops::Deref for KnownPlan {
    type Target = Plan;

    fn deref(&self) -> &Plan {
        &self.plan
    }
}

impl KnownPlan {
    fn find(description: &str) -> Option<Arc<Self>> {
        KNOWN.read().unwrap_or_else(PoisonError::into_inner).get(description).and_then(Weak::upgrade)
    }

    fn build(description: &str) -> Result<Arc<Self>> {
        let builder: PlanBuilder =
            serde_json::from_str(description).map_err(|error| Error::invalid("plan", "valid", error))?;
        let known =
            Arc::new(Self { plan: builder.build()?, description: description.into(), is_captured: false.into() });
        KNOWN.write().unwrap_or_else(PoisonError::into_inner).insert(known.description.clone(), Arc::downgrade(&known));
        Ok(known)
    }

    /// The plan for a module, which keeps it alive.
    pub fn of_module(description: &str) -> Result<Arc<Self>> {
        Self::find(description).map_or_else(|| Self::build(description), Ok)
    }

    fn cost(&self) -> usize {
        self.description.len().max(LEAST_COST)
    }
}

impl Drop for KnownPlan {
    fn drop(&mut self) {
        let mut known = KNOWN.write().unwrap_or_else(PoisonError::into_inner);
        if known.get(&self.description).is_some_and(|plan| plan.strong_count() == 0) {
            known.remove(&self.description);
        }
    }
}

/// Plans without a module, oldest first.
struct Recent {
    plans: VecDeque<Arc<KnownPlan>>,
    cost: usize,
}

impl Recent {
    fn add(&mut self, plan: Arc<KnownPlan>) {
        self.cost += plan.cost();
        while self.cost > RECENT_COST
            && let Some(oldest) = self.plans.pop_front()
        {
            self.cost -= oldest.cost();
        }
        self.plans.push_back(plan);
    }
}

/// The plan for an operator that runs in this context.
pub fn inference(context: &Context, description: &str) -> Result<Arc<KnownPlan>> {
    let plan = match KnownPlan::find(description) {
        Some(plan) => plan,
        None => KnownPlan::build(description).inspect(|plan| lock(&RECENT).add(plan.clone()))?,
    };
    let is_capturing = context.device() != Device::Cpu && Stream::open(context)?.is_capturing();
    if is_capturing && !plan.is_captured.swap(true, Ordering::Relaxed) {
        std::mem::forget(plan.clone());
    }
    Ok(plan)
}
