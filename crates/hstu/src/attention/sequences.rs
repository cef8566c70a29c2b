//! The lists that describe a batch's sequences, and their checks on the CPU. `work.cu` makes the same on a GPU.

use super::problem::Problem;
use crate::rows::MAX_TOKENS;
use fbgemm_core::Result;
use fbgemm_segments::Ints;
use fbgemm_segments::check::{self, Violation};
use std::ops::Range;

/// A sequence whose numbers have passed their checks.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(crate) struct Sequence {
    /// The token of its first query.
    pub query_start: i32,
    pub queries: i32,
    /// Key `j` is token `key_start + j`. With pages that holds only for targets, and this may be negative.
    pub key_start: i32,
    pub keys: i32,
    pub contexts: i32,
    /// The keys before the targets, contexts included.
    pub history: i32,
    /// Where its pages start in the list of ids.
    pub first_page: u32,
    /// Its number in the batch.
    pub index: u32,
}

impl Sequence {
    /// The position of the first query among the keys.
    pub fn shift(&self) -> i32 {
        self.keys - self.queries
    }
}

/// The offsets of the queries or of the keys, and how many of each slot's tokens are in use.
pub(crate) struct Slots<'a> {
    pub offsets: Ints<'a>,
    pub used: Option<Ints<'a>>,
}

pub(crate) struct PageLists<'a> {
    pub offsets: Ints<'a>,
    pub ids: Ints<'a>,
    pub last_lengths: Ints<'a>,
}

/// Every list has the length that the batch needs. Their values are unchecked.
pub(crate) struct Batch<'a> {
    pub queries: Slots<'a>,
    pub keys: Slots<'a>,
    pub contexts: Option<Ints<'a>>,
    pub context_count: usize,
    pub targets: Option<Ints<'a>>,
    pub pages: Option<PageLists<'a>>,
    /// The most queries, and the most keys, of a sequence: fewer than all tokens only if there is a bias.
    pub longest: usize,
}

fn element(list: &Ints<'_>, at: usize, low: usize, high: usize) -> Result<usize> {
    check::within(list.name(), at, list.host()?.get(at), low, high)
}

impl Slots<'_> {
    /// The tokens that a sequence uses.
    fn tokens(&self, at: usize, tokens: usize, longest: usize) -> Result<Range<usize>> {
        let begin = element(&self.offsets, at, 0, tokens)?;
        let Some(used) = &self.used else {
            return Ok(begin..element(&self.offsets, at + 1, begin, tokens.min(begin + longest))?);
        };
        let end = element(&self.offsets, at + 1, begin, tokens)?;
        Ok(begin..begin + element(used, at, 0, longest.min(end - begin))?)
    }
}

impl PageLists<'_> {
    /// Checks that a sequence's pages hold its history, and returns where they start.
    fn first_page(&self, problem: &Problem, at: usize, history: usize) -> Result<usize> {
        let page_size = problem.pages.page_size();
        let begin = element(&self.offsets, at, 0, self.ids.len())?;
        let end = element(&self.offsets, at + 1, begin, self.ids.len())?;
        let pages = history.div_ceil(page_size);
        if end != begin + pages {
            return Err(Violation::Exactly.error(self.offsets.name(), at + 1, end as i64, (begin + pages) as i64));
        }
        if pages > 0 {
            let found = self.last_lengths.host()?.get(at);
            let due = (history - (pages - 1) * page_size) as i64;
            if found != due {
                return Err(Violation::Exactly.error(self.last_lengths.name(), at, found, due));
            }
        }
        let ids = self.ids.host()?;
        for position in begin..end {
            check::index(self.ids.name(), position, ids.get(position), problem.pages.pages)?;
        }
        Ok(begin)
    }
}

impl Batch<'_> {
    pub fn len(&self) -> usize {
        self.keys.offsets.len() - 1
    }

    /// What the keys' offsets may reach. With pages they count cached tokens too.
    pub fn key_tokens(&self, problem: &Problem) -> usize {
        if self.pages.is_some() { MAX_TOKENS } else { problem.keys.tokens as usize }
    }

    /// One sequence of a batch on the CPU.
    pub fn sequence(&self, problem: &Problem, at: usize) -> Result<Sequence> {
        let keys = self.keys.tokens(at, self.key_tokens(problem), self.longest)?;
        let queries = self.queries.tokens(at, problem.queries.tokens as usize, self.longest)?;
        let most_targets = if self.pages.is_some() { keys.len().min(queries.len()) } else { keys.len() };
        let targets = self.targets.as_ref().map_or(Ok(0), |list| element(list, at, 0, most_targets))?;
        let history = keys.len() - targets;
        let contexts = match &self.contexts {
            Some(list) if !keys.is_empty() => element(list, at, 0, history)?,
            _ => self.context_count.min(history),
        };
        let first_page = self.pages.as_ref().map_or(Ok(0), |pages| pages.first_page(problem, at, history))?;
        Ok(Sequence {
            query_start: queries.start as i32,
            queries: queries.len() as i32,
            key_start: if self.pages.is_some() { queries.end as i32 - keys.len() as i32 } else { keys.start as i32 },
            keys: keys.len() as i32,
            contexts: contexts as i32,
            history: history as i32,
            first_page: first_page as u32,
            index: at as u32,
        })
    }
}
