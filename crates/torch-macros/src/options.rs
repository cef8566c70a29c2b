//! What stands in the parentheses of `#[operator(..)]`.

use syn::parse::{Parse, ParseStream};
use syn::{Error, Expr, Ident, Result, Token, bracketed, parenthesized};

pub struct Options {
    pub namespace: Ident,
    pub device: Option<Ident>,
    pub also: Vec<Ident>,
    pub results: Vec<Ident>,
    pub returns: Option<Ident>,
    /// A variant of `Dispatch`.
    pub dispatch: &'static str,
    pub traceable: bool,
    pub fake: Option<Expr>,
}

impl Parse for Options {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let namespace: Ident = input.parse()?;
        if namespace != "fbgemm" && namespace != "fbgemm_rs" {
            return Err(Error::new(namespace.span(), "the namespace comes first: `fbgemm` or `fbgemm_rs`"));
        }
        let mut options = Self {
            namespace,
            device: None,
            also: Vec::new(),
            results: Vec::new(),
            returns: None,
            dispatch: "ByDevice",
            traceable: true,
            fake: None,
        };
        while !input.is_empty() {
            input.parse::<Token![,]>()?;
            if !input.is_empty() {
                options.parse_one(input)?;
            }
        }
        Ok(options)
    }
}

impl Options {
    fn parse_one(&mut self, input: ParseStream<'_>) -> Result<()> {
        let key: Ident = input.parse()?;
        let has_value = input.parse::<Option<Token![=]>>()?.is_some();
        let list;
        match key.to_string().as_str() {
            "composite" if !has_value => self.dispatch = "Composite",
            "explicit" if !has_value => self.dispatch = "Explicit",
            "untraceable" if !has_value => self.traceable = false,
            "device" if has_value => self.device = Some(input.parse()?),
            "returns" if has_value => self.returns = Some(input.parse()?),
            "fake" if has_value => self.fake = Some(input.parse()?),
            "also" if has_value => {
                bracketed!(list in input);
                self.also.extend(list.parse_terminated(Ident::parse, Token![,])?);
            }
            "results" if has_value => {
                parenthesized!(list in input);
                self.results.extend(list.parse_terminated(Ident::parse, Token![,])?);
            }
            _ => {
                let known = "`device =`, `fake =`, `also =`, `results =`, `returns =`, `composite`, `explicit` or \
                    `untraceable`";
                return Err(Error::new(key.span(), format_args!("expected {known}")));
            }
        }
        Ok(())
    }
}
