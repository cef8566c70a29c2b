//! An operator's parameters, with their attributes.

use quote::ToTokens;
use syn::ext::IdentExt;
use syn::{Attribute, Error, Expr, ExprLit, ExprUnary, FnArg, Ident, Lit, LitStr, Pat, Result, Type, UnOp};

/// What a function is given for one of its parameters.
pub enum Input {
    Context,
    OperatorName,
    Borrows,
    /// An argument of the schema.
    Argument(Box<Parameter>),
}

pub struct Parameter {
    pub ident: Ident,
    pub rust_type: Type,
    pub schema_name: String,
    /// As a schema spells it, which is also Python's way.
    pub default: Option<String>,
    pub symbolic: bool,
    pub keyword_only: bool,
    /// Whether the schema marks it as written, if not as its type says.
    pub marked: Option<bool>,
    pub alias: Option<char>,
}

impl Input {
    /// Reads a parameter, and takes the attributes off it.
    pub fn take(input: &mut FnArg) -> Result<Self> {
        let FnArg::Typed(typed) = input else { return Err(Error::new_spanned(input, "an operator has no `self`")) };
        match type_name(&typed.ty).as_deref() {
            Some("Context") => return Ok(Self::Context),
            Some("OperatorName") => return Ok(Self::OperatorName),
            Some("Borrows") => return Ok(Self::Borrows),
            _ => {}
        }
        let Pat::Ident(pattern) = &*typed.pat else {
            return Err(Error::new_spanned(&typed.pat, "an operator's parameter needs a name"));
        };
        let mut parameter = Parameter {
            ident: pattern.ident.clone(),
            rust_type: (*typed.ty).clone(),
            schema_name: plain_name(&pattern.ident),
            default: None,
            symbolic: false,
            keyword_only: false,
            marked: None,
            alias: None,
        };
        for attribute in std::mem::take(&mut typed.attrs) {
            parameter.apply(&attribute)?;
        }
        Ok(Self::Argument(Box::new(parameter)))
    }
}

impl Parameter {
    pub fn name_in_errors(&self) -> String {
        plain_name(&self.ident)
    }

    fn apply(&mut self, attribute: &Attribute) -> Result<()> {
        match attribute.path().require_ident()?.to_string().as_str() {
            "default" => self.default = Some(default_text(&attribute.parse_args()?)?),
            "name" => self.schema_name = attribute.parse_args::<LitStr>()?.value(),
            "symbolic" => self.symbolic = true,
            "keyword_only" => self.keyword_only = true,
            "written" => self.marked = Some(true),
            "unmarked" => self.marked = Some(false),
            "alias" => {
                let letter = attribute.parse_args::<Ident>()?.to_string().parse();
                self.alias = Some(letter.map_err(|_| Error::new_spanned(attribute, "an alias is one letter"))?);
            }
            _ => {
                let known = "`default`, `symbolic`, `keyword_only`, `name`, `written`, `alias` or `unmarked`";
                return Err(Error::new_spanned(attribute, format_args!("expected {known}")));
            }
        }
        Ok(())
    }
}

/// The position of the parameter with this name.
pub fn position(parameters: &[&Parameter], ident: &Ident) -> Result<usize> {
    let found = parameters.iter().position(|parameter| parameter.name_in_errors() == plain_name(ident));
    found.ok_or_else(|| Error::new(ident.span(), format_args!("the operator has no parameter `{ident}`")))
}

fn plain_name(ident: &Ident) -> String {
    let name = ident.unraw().to_string();
    name.strip_prefix('_').unwrap_or(&name).to_owned()
}

/// The last word of a type's path, behind any reference.
fn type_name(rust_type: &Type) -> Option<String> {
    match rust_type {
        Type::Reference(reference) => type_name(&reference.elem),
        Type::Path(path) => Some(path.path.segments.last()?.ident.to_string()),
        _ => None,
    }
}

fn default_text(value: &Expr) -> Result<String> {
    Ok(match value {
        Expr::Lit(ExprLit { lit: Lit::Bool(flag), .. }) => if flag.value { "True" } else { "False" }.to_owned(),
        Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => format!("'{}'", text.value().escape_default()),
        Expr::Lit(ExprLit { lit: number @ (Lit::Int(_) | Lit::Float(_)), .. }) => number.to_token_stream().to_string(),
        Expr::Unary(ExprUnary { op: UnOp::Neg(_), expr, .. }) => format!("-{}", default_text(expr)?),
        Expr::Path(path) if path.path.is_ident("None") => "None".to_owned(),
        Expr::Array(list) if list.elems.is_empty() => "[]".to_owned(),
        _ => return Err(Error::new_spanned(value, "a default is `None`, a number, `true`, `false`, a string or `[]`")),
    })
}
