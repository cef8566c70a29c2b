//! An operator's signature as data, which `#[operator]` makes from its Rust types, and the schema that follows from it.

/// A type in a schema.
#[derive(Clone, Copy)]
pub enum Type {
    Tensor,
    Int,
    Float,
    Bool,
    Str,
    /// Another type, by its name in a schema.
    Named(&'static str),
    Optional(&'static Type),
    List(&'static Type),
}

impl Type {
    /// The type inside all lists and options.
    const fn innermost(&self) -> &Self {
        match self {
            Self::Optional(inner) | Self::List(inner) => inner.innermost(),
            _ => self,
        }
    }

    pub const fn has_tensors(&self) -> bool {
        matches!(self.innermost(), Self::Tensor)
    }

    /// Whether a default, as a schema spells it, is of this type.
    const fn accepts(&self, default: &str) -> bool {
        match (self, default.as_bytes()) {
            (Self::Optional(_), b"None") | (Self::List(_), b"[]") | (Self::Bool, b"True" | b"False") => true,
            (Self::Optional(inner), _) => inner.accepts(default),
            (Self::Int, _) => i64::from_str_radix(default, 10).is_ok(),
            (Self::Float, [b'-' | b'0'..=b'9', ..]) | (Self::Str, [b'\'', ..]) => true,
            _ => false,
        }
    }

    fn text(&self, symbolic: bool, alias: Option<char>) -> String {
        match self {
            Self::Tensor => alias.map_or("Tensor".into(), |letter| format!("Tensor({letter}!)")),
            Self::Int => if symbolic { "SymInt" } else { "int" }.into(),
            Self::Float => "float".into(),
            Self::Bool => "bool".into(),
            Self::Str => "str".into(),
            Self::Named(name) => (*name).into(),
            Self::Optional(inner) => inner.text(symbolic, alias) + "?",
            Self::List(inner) => inner.text(symbolic, alias) + "[]",
        }
    }
}

pub struct Parameter {
    pub name: &'static str,
    pub kind: Type,
    pub default: Option<&'static str>,
    pub symbolic: bool,
    pub keyword_only: bool,
    /// Whether the schema says that it is written.
    pub marked: bool,
    /// The letter of that mark, if it is not the next free one.
    pub alias: Option<char>,
}

impl Parameter {
    /// Stops the build if the attributes do not fit the type.
    pub const fn checked(self) -> Self {
        assert!(!self.symbolic || matches!(self.kind.innermost(), Type::Int), "only integers can be `#[symbolic]`");
        assert!(!self.marked || self.kind.has_tensors(), "only tensors can be `#[written]`");
        assert!(self.alias.is_none() || self.marked, "only a written tensor has an `#[alias]`");
        if let Some(default) = self.default {
            assert!(self.kind.accepts(default), "the default is not of the parameter's type");
        }
        self
    }
}

pub struct Signature {
    pub parameters: &'static [Parameter],
    pub results: &'static [Type],
    /// Empty if the results have no names.
    pub result_names: &'static [&'static str],
    /// The position of the written argument that is also the result.
    pub returned_argument: Option<usize>,
}

impl Signature {
    /// Stops the build if the options do not fit the results.
    pub const fn checked(self) -> Self {
        let names = self.result_names.len();
        assert!(names == 0 || names == self.results.len(), "`results` needs one name for each result");
        if let Some(position) = self.returned_argument {
            assert!(self.parameters[position].marked, "`returns` must name a written argument");
            assert!(matches!(self.results, [Type::Tensor]), "`returns` is for an operator that returns one tensor");
        }
        self
    }

    /// The letter of each parameter that is marked as written.
    fn aliases(&self) -> Vec<Option<char>> {
        let is_free = |letter: &char| self.parameters.iter().all(|parameter| parameter.alias != Some(*letter));
        let mut free = ('a'..='z').chain('A'..='Z').filter(is_free);
        let alias = |parameter: &Parameter| match parameter.alias {
            None if parameter.marked => free.next(),
            chosen => chosen,
        };
        self.parameters.iter().map(alias).collect()
    }

    /// The schema of an operator with this name.
    pub fn schema(&self, name: &str) -> String {
        let aliases = self.aliases();
        let mut parameters = Vec::new();
        for (parameter, &alias) in self.parameters.iter().zip(&aliases) {
            let default = parameter.default.map(|default| format!("={default}")).unwrap_or_default();
            parameters.push(format!("{} {}{default}", parameter.kind.text(parameter.symbolic, alias), parameter.name));
        }
        if let Some(first) = self.parameters.iter().position(|parameter| parameter.keyword_only) {
            parameters.insert(first, "*".into());
        }

        let alias = self.returned_argument.and_then(|position| aliases[position]);
        let mut results: Vec<_> = self.results.iter().map(|kind| kind.text(false, alias)).collect();
        for (result, name) in results.iter_mut().zip(self.result_names) {
            *result = format!("{result} {name}");
        }
        let results = match &results[..] {
            [only] if self.result_names.is_empty() => only.clone(),
            _ => format!("({})", results.join(", ")),
        };
        format!("{name}({}) -> {results}", parameters.join(", "))
    }
}
