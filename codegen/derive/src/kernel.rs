//! `#[derive(Kernel)]`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::ext::IdentExt;
use syn::meta::ParseNestedMeta;
use syn::{Attribute, Data, DeriveInput, Error, Expr, Field, Ident, LitStr, Result, Token, Type, parenthesized};

/// What `#[kernel(..)]` says.
#[derive(Default)]
struct Options {
    file: Option<LitStr>,
    /// Statements that add constants and types to `declarations`.
    exports: Vec<TokenStream>,
    common: Option<Expr>,
    hopper_only: bool,
}

/// What an `#[entry(..)]` says.
struct Entry {
    name: Ident,
    params: Type,
    threads: Expr,
}

fn named<'a>(attributes: &'a [Attribute], name: &'a str) -> impl Iterator<Item = &'a Attribute> {
    attributes.iter().filter(move |attribute| attribute.path().is_ident(name))
}

impl Options {
    fn parse(&mut self, meta: &ParseNestedMeta) -> Result<()> {
        match meta.path.require_ident()?.to_string().as_str() {
            "file" => self.file = Some(meta.value()?.parse()?),
            "common" => self.common = Some(meta.value()?.parse()?),
            "hopper_only" => self.hopper_only = true,
            "constants" => meta.parse_nested_meta(|constant| self.parse_constant(&constant))?,
            "types" => meta.parse_nested_meta(|device_type| {
                let path = device_type.path;
                self.exports.push(quote!(declarations.add::<#path>();));
                Ok(())
            })?,
            _ => return Err(meta.error("expected `file`, `constants`, `types`, `common` or `hopper_only`")),
        }
        Ok(())
    }

    /// `path::NAME`, or `NAME = expression`.
    fn parse_constant(&mut self, meta: &ParseNestedMeta) -> Result<()> {
        let path = &meta.path;
        let name = path.segments.last().map(|segment| segment.ident.to_string());
        let value: Expr = if meta.input.peek(Token![=]) { meta.value()?.parse()? } else { syn::parse_quote!(#path) };
        self.exports.push(quote!(declarations.add_constant(#name, #value);));
        Ok(())
    }
}

impl syn::parse::Parse for Entry {
    fn parse(input: syn::parse::ParseStream) -> Result<Self> {
        let name = input.parse()?;
        let params;
        parenthesized!(params in input);
        input.parse::<Token![,]>()?;
        let key: Ident = input.parse()?;
        if key != "threads" {
            return Err(Error::new_spanned(key, "expected `threads`"));
        }
        input.parse::<Token![=]>()?;
        Ok(Self { name, params: params.parse()?, threads: input.parse()? })
    }
}

/// The `Constant` of a field.
fn constant(field: &Field) -> Result<TokenStream> {
    let Some(ident) = &field.ident else {
        return Err(Error::new_spanned(field, "a kernel's constants need names"));
    };
    let name = ident.unraw().to_string().to_uppercase();
    let field_type = &field.ty;
    let mut tested = quote!(<#field_type as ::fbgemm_codegen::ConstantType>::all());
    let mut general = None;
    for attribute in named(&field.attrs, "constant") {
        attribute.parse_nested_meta(|meta| {
            let value: Expr = meta.value()?.parse()?;
            match meta.path.require_ident()?.to_string().as_str() {
                "tested" => tested = quote!(<#field_type as ::fbgemm_codegen::ConstantType>::all_of(&#value)),
                "general" => general = Some(quote!(#value)),
                _ => return Err(meta.error("expected `tested` or `general`")),
            }
            Ok(())
        })?;
    }
    let general = general.unwrap_or(quote!(<#field_type as ::fbgemm_codegen::HasGeneralValue>::GENERAL));
    Ok(quote! {
        ::fbgemm_codegen::TemplateConstant {
            name: #name,
            tested: || #tested.into_iter().map(::fbgemm_codegen::ConstantType::number).collect(),
            general: || <#field_type as ::fbgemm_codegen::ConstantType>::number(#general),
        }
    })
}

pub(crate) fn expand(input: &DeriveInput) -> Result<TokenStream> {
    let ident = &input.ident;
    let visibility = &input.vis;
    let Data::Struct(data) = &input.data else {
        return Err(Error::new_spanned(ident, "a kernel is declared by a struct"));
    };
    let mut options = Options::default();
    for attribute in named(&input.attrs, "kernel") {
        attribute.parse_nested_meta(|meta| options.parse(&meta))?;
    }
    let Options { file, exports, common, hopper_only } = options;
    let file = file.ok_or_else(|| Error::new_spanned(ident, "expected `#[kernel(file = \"name.cu\")]`"))?;
    let common = common.map_or(quote!(Vec::new), |common| quote!(|| #common().iter().map(#ident::variant).collect()));

    let entries = named(&input.attrs, "entry").map(Attribute::parse_args).collect::<Result<Vec<Entry>>>()?;
    let entry_idents: Vec<_> = entries.iter().map(|entry| &entry.name).collect();
    let entry_names: Vec<_> = entry_idents.iter().map(ToString::to_string).collect();
    let entry_indices = 0..entries.len();
    let params: Vec<_> = entries.iter().map(|entry| &entry.params).collect();
    let threads = entries.iter().map(|entry| &entry.threads);

    let constants = data.fields.iter().map(constant).collect::<Result<Vec<_>>>()?;
    let fields: Vec<_> = data.fields.iter().map(|field| &field.ident).collect();
    let field_types = data.fields.iter().map(|field| &field.ty);
    let field_indices = 0..fields.len();

    Ok(quote! {
        const _: () = {
            #[::fbgemm_codegen::linkme::distributed_slice(::fbgemm_codegen::TEMPLATES)]
            #[linkme(crate = ::fbgemm_codegen::linkme)]
            static TEMPLATE: ::fbgemm_codegen::KernelTemplate = ::fbgemm_codegen::KernelTemplate {
                file: ::fbgemm_codegen::source_file!(#file),
                entries: &[#(#entry_names),*],
                constants: &[#(#constants),*],
                hopper_only: #hopper_only,
                common: #common,
                declare: |values, declarations| {
                    let kernel = #ident { #(#fields: ::fbgemm_codegen::ConstantType::from_number(values[#field_indices])),* };
                    kernel.declare(declarations);
                },
            };

            #[allow(missing_docs, private_interfaces)]
            impl #ident {
                #visibility fn variant(&self) -> ::fbgemm_codegen::Variant {
                    TEMPLATE.variant([#(::fbgemm_codegen::ConstantType::number(self.#fields)),*])
                }

                #(#visibility fn #entry_idents(&self) -> ::fbgemm_codegen::Entry<#params> {
                    ::fbgemm_codegen::Entry::new(self.variant(), #entry_indices, (#threads) as u32)
                })*

                fn declare(&self, declarations: &mut ::fbgemm_codegen::Declarations) {
                    #(declarations.add_entry(self.#entry_idents());)*
                    #(declarations.add::<#field_types>();)*
                    #(#exports)*
                }
            }
        };
    })
}
