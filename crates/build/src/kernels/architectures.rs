//! Which GPUs to compile for, in the fewest front-end passes.

use super::KernelError;
use std::collections::BTreeMap;

const DEFAULT: [&str; 5] = ["80", "89", "90", "100", "120"];
/// The first architecture with programmatic dependent launch.
const FIRST_WITH_PDL: u32 = 90;

/// The code to generate from each virtual architecture.
#[derive(Debug)]
pub struct Architectures(BTreeMap<(u32, String), Vec<String>>);

impl Architectures {
    /// `requested` is a list such as `80,90a`; `supported` is nvcc's list of `sm_` names.
    pub fn choose(requested: Option<&str>, supported: &str) -> Result<Self, KernelError> {
        let is_supported = |number| {
            supported
                .split_whitespace()
                .any(|n| n == format!("sm_{number}"))
        };
        let names: Vec<&str> = match requested {
            Some(list) => list
                .split([',', ';', ' '])
                .filter(|name| !name.is_empty())
                .collect(),
            None => DEFAULT.to_vec(),
        };
        let refuse = |name: &str| KernelError::Architecture {
            name: name.into(),
            supported: supported.split_whitespace().collect::<Vec<_>>().join(", "),
        };
        let mut passes = BTreeMap::<_, Vec<String>>::new();
        for written in names {
            let name = written.trim_start_matches("sm_").replace('.', "");
            let digits = name.trim_end_matches(['a', 'f']);
            let number = match digits.parse::<u32>() {
                Ok(number) if is_supported(number) => number,
                _ if requested.is_none() => continue,
                _ => return Err(refuse(written)),
            };
            let pass = if digits == name {
                shared_pass(number)
            } else {
                (number, name.clone())
            };
            passes.entry(pass).or_default().push(format!("sm_{name}"));
        }
        // PTX for later GPUs, from a pass that has the wait whenever any pass does.
        let newest = passes
            .keys()
            .last()
            .ok_or_else(|| refuse(requested.unwrap_or("80")))?;
        let portable = shared_pass(newest.0);
        let ptx = format!("compute_{}", portable.1);
        passes.entry(portable).or_default().push(ptx);
        Ok(Self(passes))
    }

    pub fn flags(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|((_, pass), code)| {
            format!("-gencode=arch=compute_{pass},code=[{}]", code.join(","))
        })
    }

    /// Each pass's name and whether it has programmatic dependent launch, newest first.
    pub fn passes(&self) -> impl ExactSizeIterator<Item = (&str, bool)> {
        self.0
            .keys()
            .rev()
            .map(|(number, name)| (name.as_str(), *number >= FIRST_WITH_PDL))
    }
}

fn shared_pass(number: u32) -> (u32, String) {
    let pass = [FIRST_WITH_PDL, 80]
        .into_iter()
        .find(|&pass| number >= pass)
        .unwrap_or(number);
    (pass, pass.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flags(requested: Option<&str>, supported: &str) -> Vec<String> {
        Architectures::choose(requested, supported)
            .unwrap()
            .flags()
            .collect()
    }

    #[test]
    fn two_passes_serve_the_defaults_that_nvcc_has() {
        assert_eq!(
            flags(None, "sm_75\nsm_80\nsm_89\nsm_90\nsm_100\n"),
            [
                "-gencode=arch=compute_80,code=[sm_80,sm_89]",
                "-gencode=arch=compute_90,code=[sm_90,sm_100,compute_90]"
            ]
        );
    }

    #[test]
    fn later_gpus_never_get_ptx_with_the_wait_compiled_out() {
        assert_eq!(
            flags(Some("8.0; sm_90a"), "sm_80 sm_90"),
            [
                "-gencode=arch=compute_80,code=[sm_80]",
                "-gencode=arch=compute_90,code=[compute_90]",
                "-gencode=arch=compute_90a,code=[sm_90a]"
            ]
        );
    }

    #[test]
    fn a_requested_architecture_is_never_skipped() {
        let error = Architectures::choose(Some("90,120"), "sm_90").unwrap_err();
        assert!(error.to_string().contains("`120`"), "{error}");
    }
}
