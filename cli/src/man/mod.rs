//! `gpufrac man`: one page for every command.

use anyhow::Result;
use clap::CommandFactory;
use clap_mangen::Man;
use std::io::Write;

pub fn run() -> Result<()> {
    let mut command = crate::Cli::command().disable_help_subcommand(true);
    command.build();
    let (man, mut page) = (Man::new(command.clone()), Vec::new());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    page.extend(include_bytes!("description.roff"));
    for subcommand in command.get_subcommands() {
        describe(subcommand, &mut page)?;
    }
    page.extend(include_bytes!("reference.roff"));
    Ok(std::io::stdout().write_all(&page)?)
}

/// Adds `command`'s own page as a subsection, and then those of its subcommands.
fn describe(command: &clap::Command, page: &mut Vec<u8>) -> Result<()> {
    if command.is_hide_set() {
        return Ok(());
    }
    let (man, mut own) = (Man::new(command.clone()), Vec::new());
    man.render_synopsis_section(&mut own)?;
    man.render_description_section(&mut own)?;
    man.render_options_section(&mut own)?;
    writeln!(page, ".SS \"{}\"", command.get_bin_name().unwrap_or(command.get_name()))?;
    for line in String::from_utf8(own)?.lines() {
        writeln!(page, "{}", if line.starts_with(".SH") { ".PP" } else { line })?;
    }
    command.get_subcommands().try_for_each(|subcommand| describe(subcommand, page))
}
