//! Links the installed librift that pkg-config finds.

use std::env;
use std::process::Command;

fn main() {
    for name in ["RIFT_NO_LINK", "PKG_CONFIG_PATH", "PKG_CONFIG_LIBDIR"] {
        println!("cargo::rerun-if-env-changed={name}");
    }
    // Clippy and rustdoc link nothing, so they can do without the library.
    if env::var_os("RIFT_NO_LINK").is_some() {
        return;
    }
    if let Err(cause) = link() {
        let cause = cause.replace('\n', " ");
        println!("cargo::error=librift was not found: {cause}");
        println!("cargo::error=`meson install` it, and put rift.pc's directory in PKG_CONFIG_PATH");
    }
}

fn link() -> Result<(), String> {
    let directory = variable("libdir")?;
    println!("cargo::rerun-if-changed={}/rift.pc", variable("pcfiledir")?);
    println!("cargo::rustc-link-search=native={directory}");
    println!("cargo::rustc-link-lib=dylib=rift");
    // Cargo gives this run path to our own tests and examples only. A dependent's build script
    // gets the directory as DEP_RIFT_LIBDIR, to do the same.
    println!("cargo::rustc-link-arg=-Wl,-rpath,{directory}");
    println!("cargo::metadata=libdir={directory}");
    Ok(())
}

fn variable(name: &str) -> Result<String, String> {
    let output = Command::new("pkg-config")
        .args(["--print-errors", "--variable", name, "rift"])
        .output()
        .map_err(|error| format!("pkg-config did not run: {error}"))?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into_owned());
    }
    let escaped = String::from_utf8_lossy(&output.stdout);
    Ok(escaped.trim().replace("\\ ", " "))
}
