//! `#[derive(DeviceType)]`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::ext::IdentExt;
use syn::punctuated::Punctuated;
use syn::{Data, DataEnum, DataStruct, DeriveInput, Error, Field, LitStr, Meta, Result, Token};

pub(crate) fn expand(input: &DeriveInput) -> Result<TokenStream> {
    match &input.data {
        Data::Struct(data) if has_repr(input, "C")? => expand_struct(input, data),
        Data::Enum(data) => expand_enum(input, data),
        _ => Err(Error::new_spanned(&input.ident, "a device type is a `#[repr(C)]` struct or an enum")),
    }
}

fn has_repr(input: &DeriveInput, repr: &str) -> Result<bool> {
    for attribute in input.attrs.iter().filter(|attribute| attribute.path().is_ident("repr")) {
        let hints = attribute.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated)?;
        if hints.iter().any(|hint| hint.path().is_ident(repr)) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn expand_struct(input: &DeriveInput, data: &DataStruct) -> Result<TokenStream> {
    let ident = &input.ident;
    let name = ident.to_string();
    let fields = data.fields.iter().map(declare_field).collect::<Result<Vec<_>>>()?;
    Ok(quote! {
        // SAFETY: the struct is `repr(C)`, and is declared with the same fields in the same order.
        #[doc(hidden)]
        unsafe impl ::fbgemm_codegen::DeviceType for #ident {
            fn declare(declarations: &mut ::fbgemm_codegen::Declarations) -> String {
                declarations.add_struct::<Self>(#name, |declarations| vec![#(#fields),*])
            }
        }

        #[doc(hidden)]
        impl ::fbgemm_codegen::Declared for #ident {
            fn add_to(declarations: &mut ::fbgemm_codegen::Declarations) {
                <Self as ::fbgemm_codegen::DeviceType>::declare(declarations);
            }
        }
    })
}

/// An expression that gives the field's C++ declaration.
fn declare_field(field: &Field) -> Result<TokenStream> {
    let Some(ident) = &field.ident else {
        return Err(Error::new_spanned(field, "the fields of a device struct need names"));
    };
    let name = ident.unraw().to_string();
    let rust_type = &field.ty;
    Ok(match device_override(field)? {
        Some(cpp_type) => quote!(declarations.field_as::<#rust_type>(#name, #cpp_type)),
        None => quote!(declarations.field::<#rust_type>(#name)),
    })
}

fn device_override(field: &Field) -> Result<Option<LitStr>> {
    let Some(attribute) = field.attrs.iter().find(|attribute| attribute.path().is_ident("device")) else {
        return Ok(None);
    };
    attribute.parse_args_with(|input: syn::parse::ParseStream| {
        input.parse::<Token![as]>()?;
        input.parse::<Token![=]>()?;
        input.parse().map(Some)
    })
}

fn expand_enum(input: &DeriveInput, data: &DataEnum) -> Result<TokenStream> {
    if let Some(variant) = data.variants.iter().find(|variant| !variant.fields.is_empty()) {
        return Err(Error::new_spanned(variant, "the variants of a device enum have no fields"));
    }
    let ident = &input.ident;
    let variants = data.variants.iter().map(|variant| &variant.ident);
    let as_field = has_repr(input, "u32")?.then(|| quote!(::fbgemm_codegen::device_enum!(field #ident);));
    Ok(quote! {
        ::fbgemm_codegen::device_enum!(#ident: #(#variants),*);
        #as_field
    })
}
