//! `leeway check`.

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::Args;
use tower_leeway_gateway::Setup;

use crate::{settings, text};

#[derive(Args)]
#[command(group = clap::ArgGroup::new("settings").required(true))]
#[command(after_help = "Example:\n  leeway check leeway.toml")]
pub struct CheckArguments {
    /// The settings file
    #[arg(group = "settings")]
    file: Option<PathBuf>,
    /// The same, as `serve` takes it
    #[arg(long, value_name = "FILE", group = "settings")]
    config: Option<PathBuf>,
    /// The address that it will be served on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080", value_parser = text::address)]
    listen: SocketAddr,
}

pub fn check(arguments: CheckArguments) -> anyhow::Result<ExitCode> {
    let path = arguments.file.or(arguments.config).unwrap_or_default();
    let (file, name) = (settings::read(&path)?, path.display().to_string());
    let setup = Setup::from_settings(&file, settings::client()?, &settings::variable)
        .context(name.clone())?;
    setup.check(arguments.listen).context(name.clone())?;
    let (tenants, channels) = (setup.tenants.len(), setup.router.build()?.channels().len());
    writeln!(std::io::stdout(), "{name} is valid; channels: {channels}, tenants: {tenants}")?;
    Ok(ExitCode::SUCCESS)
}
