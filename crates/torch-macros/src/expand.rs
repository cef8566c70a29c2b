//! The code around an operator's function: its signature as data, and a kernel for torch's stack.

use crate::fake;
use crate::options::Options;
use crate::parameter::{Input, Parameter, position};
use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Error, Ident, ItemFn, Result, ReturnType};

pub fn operator(options: &Options, mut function: ItemFn) -> Result<TokenStream> {
    let inputs: Vec<_> = function.sig.inputs.iter_mut().map(Input::take).collect::<Result<_>>()?;
    let mut parameters = Vec::new();
    for input in &inputs {
        if let Input::Argument(parameter) = input {
            parameters.push(&**parameter);
        }
    }
    let ReturnType::Type(_, returned) = &function.sig.output else {
        return Err(Error::new_spanned(&function.sig, "an operator returns a `Result`"));
    };
    let name = &function.sig.ident;
    let signature = signature(options, &parameters, returned)?;
    let body = body(options, name, &inputs, &parameters)?;
    let fake = optional(options.fake.as_ref().map(|rule| fake::python_function(rule, &parameters)).transpose()?);
    let registrations = std::iter::once(name).chain(&options.also).map(|name| registration(options, name, &fake));
    Ok(quote! {
        #[allow(clippy::too_many_arguments, clippy::type_complexity, non_snake_case)]
        #function

        #[allow(clippy::type_complexity)]
        const _: () = {
            const __SIGNATURE: crate::schema::Signature = #signature;

            unsafe fn __body(__name: &'static str, __stack: *mut u64) -> #returned {
                #body
            }

            #(#registrations)*
        };
    })
}

fn optional(value: Option<impl ToTokens>) -> TokenStream {
    value.map_or(quote!(None), |value| quote!(Some(#value)))
}

/// The parameter's type as an `Argument`. One that is none is reported where it stands.
fn as_argument(parameter: &Parameter) -> TokenStream {
    let rust_type = &parameter.rust_type;
    quote_spanned!(rust_type.span()=> <#rust_type as crate::arguments::Argument>)
}

fn signature(options: &Options, parameters: &[&Parameter], returned: &syn::Type) -> Result<TokenStream> {
    let described = parameters.iter().map(|parameter| {
        let Parameter { schema_name, symbolic, keyword_only, .. } = parameter;
        let argument = as_argument(parameter);
        let default = optional(parameter.default.as_ref());
        let marked = parameter.marked.map_or(quote!(#argument::WRITES), |marked| quote!(#marked));
        let alias = optional(parameter.alias);
        quote_spanned! {parameter.ident.span()=>
            crate::schema::Parameter {
                name: #schema_name,
                kind: <#argument::Slot as crate::slots::FromSlot>::TYPE,
                default: #default,
                symbolic: #symbolic,
                keyword_only: #keyword_only,
                marked: #marked,
                alias: #alias,
            }
            .checked()
        }
    });
    let result_names = options.results.iter().map(Ident::to_string);
    let returned_argument = optional(options.returns.as_ref().map(|name| position(parameters, name)).transpose()?);
    Ok(quote! {
        crate::schema::Signature {
            parameters: &[#(#described),*],
            results: <#returned as crate::slots::Results>::TYPES,
            result_names: &[#(#result_names),*],
            returned_argument: #returned_argument,
        }
        .checked()
    })
}

/// Takes the arguments off the stack, borrows them and calls the function.
fn body(options: &Options, function: &Ident, inputs: &[Input], parameters: &[&Parameter]) -> Result<TokenStream> {
    let indices = 0..parameters.len();
    let slots: Vec<_> = indices.clone().map(|index| format_ident!("__slot{index}")).collect();
    let values: Vec<_> = indices.clone().map(|index| format_ident!("__value{index}")).collect();
    let arguments: Vec<_> = parameters.iter().map(|parameter| as_argument(parameter)).collect();
    let names: Vec<_> = parameters.iter().map(|parameter| parameter.name_in_errors()).collect();
    let lends_borrows = inputs.iter().any(|input| matches!(input, Input::Borrows));

    let context = if inputs.iter().any(|input| matches!(input, Input::Context)) {
        let candidates = match &options.device {
            Some(name) => position(parameters, name).map(|index| index..index + 1)?,
            None => indices.clone(),
        };
        let arguments = &arguments[candidates.clone()];
        let values = &values[candidates.clone()];
        let names = &names[candidates];
        quote! {
            const _: () = assert!(
                false #(|| <#arguments::Slot as crate::slots::FromSlot>::TYPE.has_tensors())*,
                "a `&Context` needs a tensor argument, whose device it is on",
            );
            let __device = None #(.or_else(|| #arguments::device(&#values, #names)))*;
            let __context = crate::contexts::current(__device.unwrap_or_else(crate::arguments::no_device)?)?;
        }
    } else if let Some(name) = &options.device {
        return Err(Error::new(name.span(), "`device` chooses a `&Context`, and the function takes none"));
    } else {
        TokenStream::new()
    };

    let mut next_value = values.iter();
    let passed = inputs.iter().map(|input| match input {
        Input::Context => quote!(&__context),
        Input::OperatorName => quote!(__name),
        Input::Borrows => quote!(&__borrows),
        Input::Argument(_) => next_value.next().to_token_stream(),
    });
    // Every slot is taken before the first failure is returned, so that all are freed. Taking is sound because the
    // schema that torch has followed was made from the same `Slot` types, and `Operator::run` has checked the count.
    Ok(quote! {
        #(let #slots = unsafe { <#arguments::Slot as crate::slots::FromSlot>::take(__stack.add(#indices).read()) };)*
        #(let #slots = #slots?;)*
        let __borrows = crate::borrows::Borrows::new(#lends_borrows #(|| #arguments::WRITES)*);
        #(let #values = #arguments::lend(&#slots, &__borrows, #names)?;)*
        #context
        #function(#(#passed),*)
    })
}

fn registration(options: &Options, name: &Ident, fake: &TokenStream) -> TokenStream {
    let namespace = options.namespace.to_string();
    let name = name.to_string();
    let dispatch = Ident::new(options.dispatch, Span::call_site());
    let traceable = options.traceable;
    quote! {
        const _: () = {
            #[linkme::distributed_slice(crate::stack::OPERATORS)]
            static OPERATOR: crate::stack::Operator = crate::stack::Operator {
                namespace: #namespace,
                name: #name,
                signature: __SIGNATURE,
                dispatch: crate::stack::Dispatch::#dispatch,
                traceable: #traceable,
                fake: #fake,
                kernel: __kernel,
            };

            unsafe extern "C-unwind" fn __kernel(stack: *mut u64, arguments: u64, results: u64) {
                // SAFETY: torch calls this by the schema of `__SIGNATURE`, which `__body` follows.
                unsafe { OPERATOR.run(stack, arguments, results, __body) }
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The generated code or the error, for a function with these parameters after its context.
    fn expand(options: TokenStream, parameters: TokenStream) -> std::result::Result<String, String> {
        let function = syn::parse_quote!(fn f(context: &Context, #parameters) -> Result<Tensor> {});
        let expanded = syn::parse2(options).and_then(|options| operator(&options, function));
        expanded.map(|code| code.to_string()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_fake_rule_becomes_python_with_the_schemas_names_and_defaults() {
        let options = quote!(
            fbgemm,
            fake = (
                like(x),
                if flag {
                    empty(x, [*x.shape[..-1], (n - 1) / 2], int32)
                }
            )
        );
        let parameters = quote! {
            #[name("X")] x: View,
            #[default(-1)] _n: i64,
            #[keyword_only] #[default(false)] flag: bool,
        };
        let python = "lambda X, n=-1, *, flag=False: (X.new_empty(X.shape), \
            (X.new_empty([*X.shape[:-1], (n - 1) // 2], dtype=torch.int32) if flag else None))";
        let code = expand(options, parameters).unwrap();
        assert!(code.contains(python), "{code}");
    }

    #[test]
    fn slips_stop_the_build() {
        let refuses = |options, parameters, message: &str| {
            let error = expand(options, parameters).unwrap_err();
            assert!(error.contains(message), "{error}");
        };
        refuses(quote!(aten), quote!(x: View), "the namespace comes first");
        refuses(quote!(fbgemm, shape = x), quote!(x: View), "expected `device =`");
        refuses(quote!(fbgemm, device = y), quote!(x: View), "no parameter `y`");
        refuses(quote!(fbgemm, fake = like(y)), quote!(x: View), "no parameter `y`");
        refuses(quote!(fbgemm, fake = like(x, int33)), quote!(x: View), "expected a parameter, or one of");
        refuses(quote!(fbgemm, fake = empty(x, [x.len()])), quote!(x: View), "cannot compute this");
        refuses(quote!(fbgemm), quote!(#[default(1 + 1)] n: i64), "a default is");
        refuses(quote!(fbgemm), quote!((x, y): (View, View)), "needs a name");
    }
}
