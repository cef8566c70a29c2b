//! Translates a fake rule into a Python function. Only Python can compute with torch's symbolic sizes.

use crate::parameter::{Parameter, position};
use quote::ToTokens;
use syn::punctuated::Punctuated;
use syn::{BinOp, Error, Expr, ExprCall, ExprIndex, ExprLit, ExprUnary, Lit, RangeLimits, Result, Stmt, Token, UnOp};

const DTYPES: &[&str] = &[
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e8m0fnu",
    "float4_e2m1fn_x2",
];

const DYNAMIC_SIZE: &str = "torch.library.get_ctx().new_dynamic_size()";

/// A `lambda` that takes the operator's arguments, and needs no global but `torch`.
pub fn python_function(rule: &Expr, parameters: &[&Parameter]) -> Result<String> {
    let declare = |parameter: &&Parameter| match &parameter.default {
        Some(default) => format!("{}={default}", parameter.schema_name),
        None => parameter.schema_name.clone(),
    };
    let mut declared: Vec<_> = parameters.iter().map(declare).collect();
    if let Some(first) = parameters.iter().position(|parameter| parameter.keyword_only) {
        declared.insert(first, "*".to_owned());
    }
    Ok(format!("lambda {}: {}", declared.join(", "), Translator { parameters }.result(rule)?))
}

struct Translator<'a> {
    parameters: &'a [&'a Parameter],
}

impl Translator<'_> {
    fn result(&self, rule: &Expr) -> Result<String> {
        let unknown = || Error::new_spanned(rule, "expected `()`, `like(..)`, `empty(..)`, a tuple, a list or `if`");
        match rule {
            Expr::Tuple(tuple) if tuple.elems.is_empty() => Ok("None".to_owned()),
            Expr::Tuple(tuple) => Ok(format!("({})", self.each(&tuple.elems, Self::result)?)),
            Expr::Array(list) => Ok(format!("[{}]", self.each(&list.elems, Self::result)?)),
            Expr::If(optional) if optional.else_branch.is_none() => {
                let [Stmt::Expr(rule, None)] = &optional.then_branch.stmts[..] else { return Err(unknown()) };
                Ok(format!("({} if {} else None)", self.result(rule)?, self.argument(&optional.cond)?))
            }
            Expr::Call(call) => {
                let arguments: Vec<_> = call.args.iter().collect();
                match (callee(call).as_str(), &arguments[..]) {
                    ("like", [tensor, dtype @ ..]) => {
                        self.new_empty(tensor, &format!("{}.shape", self.argument(tensor)?), dtype)
                    }
                    ("empty", [tensor, Expr::Array(shape), dtype @ ..]) => {
                        self.new_empty(tensor, &format!("[{}]", self.each(&shape.elems, Self::extents)?), dtype)
                    }
                    _ => Err(unknown()),
                }
            }
            _ => Err(unknown()),
        }
    }

    fn new_empty(&self, tensor: &Expr, shape: &str, dtype: &[&Expr]) -> Result<String> {
        let tensor = self.argument(tensor)?;
        match dtype {
            [] => Ok(format!("{tensor}.new_empty({shape})")),
            [dtype] => Ok(format!("{tensor}.new_empty({shape}, dtype={})", self.dtype(dtype)?)),
            [_, extra, ..] => Err(Error::new_spanned(extra, "nothing follows the type")),
        }
    }

    fn dtype(&self, dtype: &Expr) -> Result<String> {
        let name = dtype.to_token_stream().to_string();
        if DTYPES.contains(&name.as_str()) {
            return Ok(format!("torch.{name}"));
        }
        let unknown = |_| Error::new_spanned(dtype, format_args!("expected a parameter, or one of {DTYPES:?}"));
        self.argument(dtype).map_err(unknown)
    }

    /// A parameter, or an item of one.
    fn argument(&self, argument: &Expr) -> Result<String> {
        match argument {
            Expr::Path(path) => {
                let index = position(self.parameters, path.path.require_ident()?)?;
                Ok(self.parameters[index].schema_name.clone())
            }
            Expr::Index(item) => Ok(format!("{}[{}]", self.argument(&item.expr)?, self.extent(&item.index)?)),
            _ => Err(Error::new_spanned(argument, "expected a parameter of the operator")),
        }
    }

    /// One extent, or several after a `*`.
    fn extents(&self, extents: &Expr) -> Result<String> {
        match extents {
            Expr::Unary(ExprUnary { op: UnOp::Deref(_), expr, .. }) => Ok(format!("*{}", self.sequence(expr)?)),
            _ => self.extent(extents),
        }
    }

    /// `x.shape`, a list parameter, or a part of either.
    fn sequence(&self, sequence: &Expr) -> Result<String> {
        match sequence {
            Expr::Field(field) if field.member.to_token_stream().to_string() == "shape" => {
                Ok(format!("{}.shape", self.argument(&field.base)?))
            }
            Expr::Index(ExprIndex { expr, index, .. }) => match &**index {
                Expr::Range(range) if matches!(range.limits, RangeLimits::HalfOpen(_)) => {
                    let bound = |bound: Option<&Expr>| bound.map_or(Ok(String::new()), |bound| self.extent(bound));
                    let start = bound(range.start.as_deref())?;
                    let end = bound(range.end.as_deref())?;
                    Ok(format!("{}[{start}:{end}]", self.sequence(expr)?))
                }
                _ => Err(Error::new_spanned(index, "expected a range such as `1..` or `..-1`")),
            },
            _ => self.argument(sequence),
        }
    }

    fn extent(&self, extent: &Expr) -> Result<String> {
        let unknown = || Error::new_spanned(extent, "a fake rule cannot compute this: see `operator`");
        Ok(match extent {
            Expr::Lit(ExprLit { lit: Lit::Int(number), .. }) => number.base10_digits().to_owned(),
            Expr::Path(_) => self.argument(extent)?,
            Expr::Paren(inner) => format!("({})", self.extent(&inner.expr)?),
            Expr::Unary(ExprUnary { op: UnOp::Neg(_), expr, .. }) => format!("-{}", self.extent(expr)?),
            Expr::Index(item) => format!("{}[{}]", self.sequence(&item.expr)?, self.extent(&item.index)?),
            Expr::MethodCall(call) if call.method == "numel" && call.args.is_empty() => {
                format!("{}.numel()", self.argument(&call.receiver)?)
            }
            // These have the same precedence in both languages.
            Expr::Binary(binary) => {
                let sign = match binary.op {
                    BinOp::Add(_) => "+",
                    BinOp::Sub(_) => "-",
                    BinOp::Mul(_) => "*",
                    BinOp::Div(_) => "//",
                    _ => return Err(unknown()),
                };
                format!("{} {sign} {}", self.extent(&binary.left)?, self.extent(&binary.right)?)
            }
            Expr::Call(call) => match (callee(call).as_str(), call.args.len()) {
                ("max", 2) => format!("torch.sym_max({})", self.each(&call.args, Self::extent)?),
                ("dynamic", 0) => DYNAMIC_SIZE.to_owned(),
                ("dynamic_unless", 1) => {
                    let hint = self.argument(&call.args[0])?;
                    format!("({DYNAMIC_SIZE} if {hint} is None else {hint})")
                }
                _ => return Err(unknown()),
            },
            _ => return Err(unknown()),
        })
    }

    fn each(
        &self,
        items: &Punctuated<Expr, Token![,]>,
        translate: fn(&Self, &Expr) -> Result<String>,
    ) -> Result<String> {
        let items: Vec<_> = items.iter().map(|item| translate(self, item)).collect::<Result<_>>()?;
        Ok(items.join(", "))
    }
}

fn callee(call: &ExprCall) -> String {
    call.func.to_token_stream().to_string()
}
