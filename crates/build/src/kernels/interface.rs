//! What a compiled file offers: its source's signatures, checked against its PTX.

use super::ptx::{Ptx, Waiting};
use super::signature::{Parameter, Passing};
use super::source::{Definition, KernelDefinition, Source};
use super::tokens::{Spelled, Token, strip_attributes};

pub struct Kernel {
    pub name: String,
    /// The parameter list as C++.
    pub declaration: String,
    pub parameters: Vec<Parameter>,
    pub waiting: Waiting,
}

pub struct Constant {
    pub name: String,
    pub ty: &'static str,
    pub value: i128,
}

pub struct Interface {
    pub kernels: Vec<Kernel>,
    pub constants: Vec<Constant>,
}

/// One front-end pass's output.
pub struct Pass<'a> {
    pub ptx: Ptx<'a>,
    /// Whether it serves GPUs that have programmatic edges.
    pub has_pdl: bool,
}

impl Interface {
    /// The error is a sentence about the kernel at fault.
    pub fn read(preprocessed: &str, passes: &[Pass]) -> Result<Self, String> {
        let source = Source::parse(preprocessed);
        let kernels: Vec<Kernel> = (source.kernels.iter())
            .map(|kernel| {
                read_kernel(&source, kernel, passes)
                    .map_err(|problem| format!("kernel `{}`: {problem}", kernel.name))
            })
            .collect::<Result<_, _>>()?;
        let mut entries = passes.iter().take(1).flat_map(|pass| pass.ptx.entries());
        match entries.find(|e| !e.starts_with("_Z") && kernels.iter().all(|k| k.name != *e)) {
            Some(entry) => Err(format!(
                "kernel `{entry}`: its definition could not be read"
            )),
            None => Ok(Self {
                kernels,
                constants: constants(&source),
            }),
        }
    }
}

fn read_kernel(
    source: &Source,
    kernel: &KernelDefinition,
    passes: &[Pass],
) -> Result<Kernel, String> {
    let spelled: Vec<String> = (kernel.parameters.iter())
        .map(|tokens| Spelled(&strip_attributes(tokens).0).to_string())
        .collect();
    let parameters: Vec<Parameter> = (kernel.parameters.iter().zip(&spelled))
        .map(|(tokens, text)| {
            source
                .parameter(tokens)
                .map_err(|problem| format!("parameter `{text}`: {problem}"))
        })
        .collect::<Result<_, _>>()?;
    let sizes: Vec<usize> = parameters.iter().map(Parameter::size).collect();
    for pass in passes {
        let compiled = pass
            .ptx
            .parameter_sizes(&kernel.name)
            .ok_or("it must be declared `extern \"C\"`, and be defined for every architecture")?;
        if compiled != sizes {
            return Err(format!(
                "its parameters compiled to {compiled:?} bytes, but their Rust forms have {sizes:?}"
            ));
        }
    }
    Ok(Kernel {
        name: kernel.name.clone(),
        declaration: spelled.join(", "),
        waiting: waiting(&kernel.name, &parameters, passes),
        parameters,
    })
}

fn waiting(kernel: &str, parameters: &[Parameter], passes: &[Pass]) -> Waiting {
    let guarded: Vec<(usize, &str)> = (parameters.iter().enumerate())
        .filter(|(_, parameter)| matches!(parameter.passing, Passing::In | Passing::Out))
        .map(|(index, parameter)| (index, parameter.name.as_deref().unwrap_or("a view")))
        .collect();
    let verdict = (passes.iter().filter(|pass| pass.has_pdl))
        .map(|pass| pass.ptx.waiting(kernel, &guarded))
        .reduce(|worst, next| {
            if worst == Waiting::Always {
                next
            } else {
                worst
            }
        });
    match verdict {
        // Raw pointers are a choice, which `Kernel::assume_waits` can vouch for.
        Some(Waiting::Always) if parameters.iter().any(Parameter::is_raw) => Waiting::Never,
        verdict => verdict.unwrap_or(Waiting::Never),
    }
}

fn constants(source: &Source) -> Vec<Constant> {
    let constant = |(name, definition): (&String, &Definition)| {
        let Definition::Constant { ty, value } = definition else {
            return None;
        };
        let value = match &value[..] {
            [Token::Punct('-'), magnitude] => {
                -i128::from(source.evaluate(std::slice::from_ref(magnitude))?)
            }
            value => source.evaluate(value)?.into(),
        };
        Some(Constant {
            name: name.clone(),
            ty: source.holds(ty, value)?,
            value,
        })
    };
    let upper_case = source
        .definitions
        .iter()
        .filter(|(name, _)| **name == name.to_uppercase());
    upper_case.filter_map(constant).collect()
}
