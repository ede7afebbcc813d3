//! Compiles the test driver against the real `cuda.h`, as shared libraries.

use std::env;
use std::error::Error;
use std::path::PathBuf;

use cuda_replay_build::Toolkit;

const SOURCES: [&str; 5] = ["state.c", "device.c", "memory.c", "work.c", "graph.c"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=driver");
    println!("cargo::rustc-env=TARGET={}", env::var("TARGET")?);
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let toolkit = Toolkit::find().map_err(|error| error.to_string())?;
    for (name, release) in [("CURRENT_DRIVER", "13000"), ("OLD_DRIVER", "12020")] {
        let compiler = cc::Build::new()
            .includes(toolkit.include_dirs())
            .std("gnu11")
            .define("RELEASE", release)
            .flag("-Wno-unused-parameter")
            .warnings_into_errors(true)
            .try_get_compiler()?;
        let library = out.join(name).with_extension(env::consts::DLL_EXTENSION);
        let mut command = compiler.to_command();
        command.arg("-shared").arg("-o").arg(&library);
        if !command
            .args(SOURCES.map(|file| format!("driver/{file}")))
            .status()?
            .success()
        {
            return Err("the test driver does not compile against this cuda.h".into());
        }
        println!("cargo::rustc-env={name}={}", library.display());
    }
    Ok(())
}
