//! What is known of tables beside their plan: their names, and their poolings where those differ.

use super::{Plan, PlanBuilder, Pooling};
use fbgemm_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::HashMap;

/// The most names that an error lists.
const LISTED: usize = 20;

/// A plan and its catalog, as a checkpoint has them.
#[derive(Serialize, Deserialize)]
pub(super) struct Description {
    /// A [`PlanBuilder`], whose `pooling` may be a list by table. A release that would pool all alike refuses that.
    plan: Value,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    table_names: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    feature_names: Vec<String>,
}

/// Each list is whole or empty.
#[derive(Debug, Default)]
pub(super) struct Catalog {
    table_names: Vec<String>,
    tables_by_name: HashMap<String, usize>,
    feature_names: Vec<String>,
    poolings: Vec<Pooling>,
}

fn check_len(argument: &str, len: usize, expected: usize) -> Result<()> {
    if len != expected {
        return Err(Error::invalid(argument, format_args!("{expected} long"), format_args!("{len} long")));
    }
    Ok(())
}

fn bad_plan(error: serde_json::Error) -> Error {
    Error::new(ErrorKind::InvalidArgument, error)
}

/// Some names in backticks, for an error.
fn list(names: &[String]) -> String {
    let more = if names.len() > LISTED { format!(" and {} more", names.len() - LISTED) } else { String::new() };
    names.iter().take(LISTED).map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ") + &more
}

impl Description {
    pub(super) fn build(mut self) -> Result<(Plan, Catalog)> {
        let mut catalog = Catalog::default();
        if let Some(pooling) = self.plan.get_mut("pooling").filter(|pooling| pooling.is_array()) {
            catalog.poolings = Vec::deserialize(&*pooling).map_err(bad_plan)?;
            *pooling = "sum".into();
        }
        let plan = PlanBuilder::deserialize(&self.plan).map_err(bad_plan)?.placed(None).build()?;
        if !catalog.poolings.is_empty() {
            check_len("pooling", catalog.poolings.len(), plan.tables().len())?;
        }
        if !self.table_names.is_empty() {
            catalog.name_tables(self.table_names, &plan)?;
        }
        if !self.feature_names.is_empty() {
            check_len("feature_names", self.feature_names.len(), plan.feature_count())?;
        }
        catalog.feature_names = self.feature_names;
        Ok((plan, catalog))
    }
}

impl Catalog {
    pub(super) fn describe(&self, plan: &Plan) -> Result<Description> {
        let mut plan = serde_json::to_value(plan.to_builder().placed(None)).map_err(bad_plan)?;
        if self.pools_differently() {
            plan["pooling"] = serde_json::to_value(&self.poolings).map_err(bad_plan)?;
        }
        Ok(Description { plan, table_names: self.table_names.clone(), feature_names: self.feature_names.clone() })
    }

    pub(super) fn name_tables(&mut self, names: Vec<String>, plan: &Plan) -> Result<()> {
        check_len("names", names.len(), plan.tables().len())?;
        let mut tables_by_name = HashMap::new();
        for (table, name) in names.iter().enumerate() {
            if tables_by_name.insert(name.clone(), table).is_some() {
                return Err(Error::bad_argument(
                    "names",
                    format_args!("`names` must be distinct, but has `{name}` twice"),
                ));
            }
        }
        self.tables_by_name = tables_by_name;
        self.table_names = names;
        Ok(())
    }

    pub(super) fn table_names(&self) -> &[String] {
        &self.table_names
    }

    pub(super) fn feature_names(&self) -> &[String] {
        &self.feature_names
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.tables_by_name.contains_key(name)
    }

    pub(super) fn find(&self, name: &str) -> Result<usize> {
        self.tables_by_name.get(name).copied().ok_or_else(|| {
            let known = match &self.table_names[..] {
                [] => "have no names".to_owned(),
                names => format!("are {}", list(names)),
            };
            Error::bad_argument("name", format_args!("`name` is `{name}`, but the tables {known}"))
        })
    }

    /// What a message calls a table.
    pub(super) fn label(&self, table: usize) -> String {
        self.table_names.get(table).map_or_else(|| table.to_string(), |name| format!("`{name}`"))
    }

    /// Adds the name of the table that a plan's error is about.
    pub(super) fn with_name(&self, error: Error) -> Error {
        let number = error.argument().and_then(|argument| argument.strip_prefix("tables[")?.split(']').next());
        match number.and_then(|number| self.table_names.get(number.parse::<usize>().ok()?)) {
            Some(name) => Error::new(error.kind(), format_args!("in table `{name}`: {error}")),
            None => error,
        }
    }

    pub(super) fn pools_differently(&self) -> bool {
        !self.poolings.is_empty()
    }

    pub(super) fn pooling(&self, plan: &Plan, table: usize) -> Pooling {
        self.poolings.get(table).copied().unwrap_or(plan.pooling())
    }

    /// Leaves pooling to the plan.
    pub(super) fn pool_alike(&mut self) {
        self.poolings.clear();
    }
}
