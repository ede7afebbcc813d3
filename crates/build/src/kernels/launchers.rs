//! The Rust source of a file's launchers.

use super::interface::{Interface, Kernel};
use super::ptx::Waiting;
use super::signature::{Passing, Struct, Type};
use std::collections::BTreeMap;
use std::path::Path;

const ALLOW: &str = "#[allow(dead_code, non_snake_case, non_camel_case_types, clippy::all)]";
const KEYWORDS: &str = "_ abstract as async await become box crate dyn final fn gen impl in let \
    loop macro match mod move mut override priv pub ref self Self super trait type typeof unsafe \
    unsized use where yield";

/// Without a fatbin, the result serves documentation alone and fails to load.
pub fn generate(interface: &Interface, fatbin: Option<&Path>) -> String {
    let mut structs = BTreeMap::new();
    for parameter in interface
        .kernels
        .iter()
        .flat_map(|kernel| &kernel.parameters)
    {
        collect_structs(&parameter.ty, &mut structs);
    }
    let mut code: String = structs.into_values().map(structure).collect();
    for constant in &interface.constants {
        let (name, ty, value) = (&constant.name, constant.ty, constant.value);
        code += &format!(
            "/// `{name}` of the CUDA source.\n{ALLOW}\npub const {name}: {ty} = {value};\n\n"
        );
    }
    let each = |item: fn(&Kernel) -> String| interface.kernels.iter().map(item).collect::<String>();
    let (fields, loads, launchers) = (each(field), each(load), each(launcher));
    let image = fatbin.map_or("[]".into(), |path| format!("*include_bytes!({path:?})"));
    code + &format!(
        "/// The kernels of one CUDA source file, loaded on a device.
#[derive(Clone)]
{ALLOW}
pub struct Kernels {{
{fields}}}

{ALLOW}
impl Kernels {{
    /// The fatbin, for another library to load.
    pub fn image() -> &'static [u8] {{
        #[repr(C, align(16))]
        struct Aligned<T: ?Sized>(T);
        static IMAGE: &Aligned<[u8]> = &Aligned({image});
        &IMAGE.0
    }}

    /// Loads the kernels on `device`.
    #[allow(unused_variables)]
    pub fn load(device: &::cuda_replay::Device) -> ::cuda_replay::Result<Self> {{
        let module = ::cuda_replay::Module::load(device, Self::image())?;
        Ok(Self {{
{loads}        }})
    }}
{launchers}}}
"
    )
}

fn field(kernel: &Kernel) -> String {
    format!(
        "    /// `{}({})`\n    pub {}: ::cuda_replay::Kernel,\n",
        kernel.name,
        kernel.declaration,
        method_name(kernel)
    )
}

fn load(kernel: &Kernel) -> String {
    let (field, name, arity) = (method_name(kernel), &kernel.name, kernel.parameters.len());
    let (proof, vouch) = match kernel.waiting {
        Waiting::Always => (", and that every path waits", ".assume_waits()"),
        _ => ("", ""),
    };
    format!(
        "            // SAFETY: the build read from the PTX how many parameters it has{proof}.
            {field}: unsafe {{ module.kernel_with_arity({name:?}, {arity})?{vouch} }},\n"
    )
}

fn launcher(kernel: &Kernel) -> String {
    let (mut parameters, mut arguments) = (String::new(), String::new());
    let mut taken = vec!["queue".to_owned(), "config".to_owned()];
    for (index, parameter) in kernel.parameters.iter().enumerate() {
        let name = parameter
            .name
            .clone()
            .unwrap_or(format!("argument_{index}"));
        let name = identifier(&name, &taken);
        let ty = rust_type(&parameter.ty);
        let memory = |view, access| {
            let view = format!("::cuda_replay::{view}<'a, {ty}>");
            (
                format!("impl Into<{view}>"),
                format!("{access}(Into::<{view}>::into({name}))"),
            )
        };
        let (ty, argument) = match (parameter.passing, &parameter.ty) {
            (Passing::Value, Type::Bool) => ("bool".into(), format!("value(&u8::from({name}))")),
            (Passing::Value, _) => (ty.clone(), format!("value(&{name})")),
            (Passing::In | Passing::ConstPointer, _) => memory("View", "reads"),
            (Passing::Const, _) => memory("View", "constant"),
            (Passing::Out | Passing::MutPointer, _) => memory("ViewMut", "writes"),
        };
        parameters += &format!("        {name}: {ty},\n");
        arguments += &format!("                ::cuda_replay::Arg::{argument},\n");
        taken.push(name);
    }
    let (name, declaration, method) = (&kernel.name, &kernel.declaration, method_name(kernel));
    format!(
        "
    /// Launches `{name}({declaration})`.
    ///
    /// # Safety
    /// With this configuration and these arguments, the kernel must stay inside its views.
    #[inline]
    pub unsafe fn {method}<'a>(
        &self,
        queue: &mut ::cuda_replay::Queue,
        config: ::cuda_replay::LaunchConfig,
{parameters}    ) -> ::cuda_replay::Result<()> {{
        // SAFETY: the types are the kernel's own, and the caller answers for the bounds.
        unsafe {{
            queue.launch(&self.{method}, config, &[
{arguments}            ])
        }}
    }}
"
    )
}

fn structure(definition: &Struct) -> String {
    let name = identifier(&definition.name, &[]);
    let fields: String = (definition.fields.iter())
        .map(|(field, ty)| {
            let (field, ty) = (identifier(field, &[]), rust_type(ty));
            format!("    /// `{field}` of the CUDA source.\n    pub {field}: {ty},\n")
        })
        .collect();
    format!(
        "/// `struct {name}` of the CUDA source.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, ::cuda_replay::bytemuck::Pod, ::cuda_replay::bytemuck::Zeroable)]
#[bytemuck(crate = \"::cuda_replay::bytemuck\")]
{ALLOW}
pub struct {name} {{
{fields}}}

impl Default for {name} {{
    fn default() -> Self {{
        ::cuda_replay::bytemuck::Zeroable::zeroed()
    }}
}}

"
    )
}

fn collect_structs<'a>(ty: &'a Type, found: &mut BTreeMap<&'a str, &'a Struct>) {
    match ty {
        Type::Array { element, .. } => collect_structs(element, found),
        Type::Struct(definition) => {
            found.insert(&definition.name, definition);
            for (_, field) in &definition.fields {
                collect_structs(field, found);
            }
        }
        _ => {}
    }
}

fn rust_type(ty: &Type) -> String {
    match ty {
        Type::Scalar { rust, .. } => (*rust).into(),
        // Device memory may hold any byte, which a Rust `bool` may not.
        Type::Bool => "u8".into(),
        Type::Address => "u64".into(),
        Type::Array { element, len, .. } => format!("[{}; {len}]", rust_type(element)),
        Type::Struct(definition) => identifier(&definition.name, &[]),
    }
}

fn method_name(kernel: &Kernel) -> String {
    identifier(&kernel.name, &["load", "image", "clone"].map(String::from))
}

/// Adds underscores to a C++ name until Rust can use it.
fn identifier(name: &str, taken: &[String]) -> String {
    let mut name = name.to_owned();
    while taken.contains(&name) || KEYWORDS.split(' ').any(|keyword| keyword == name) {
        name.push('_');
    }
    name
}
