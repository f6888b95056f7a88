//! The terminal, given back as it was however `top` ends.

use ratatui::DefaultTerminal;
use std::io;

pub struct Terminal(pub DefaultTerminal);

impl Terminal {
    /// Also has a panic restore the terminal before it prints.
    pub fn take() -> io::Result<Self> {
        ratatui::try_init().map(Self).inspect_err(|_| drop(ratatui::try_restore()))
    }

    /// Ctrl-Z, which a raw terminal leaves to the program. Returns when the shell resumes it.
    pub fn suspend(&mut self) -> io::Result<()> {
        self.0.show_cursor()?;
        ratatui::try_restore()?;
        // The whole group stops, as when the terminal sends it.
        rustix::process::kill_current_process_group(rustix::process::Signal::TSTP)?;
        self.0 = ratatui::try_init()?;
        Ok(())
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // After a hang-up there is nothing left to restore.
        let _ = ratatui::try_restore();
    }
}
