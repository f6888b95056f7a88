//! `gpufrac top`.

mod app;
mod chart;
mod columns;
mod details;
mod history;
mod list;
mod look;
mod processes;
mod screen;
mod subject;
mod terminal;
#[cfg(test)]
mod tests;

use crate::host;
use anyhow::{Context, Result, anyhow, ensure};
use app::{App, Request};
use gpufrac_host::Signals;
use gpufrac_host::snapshot::{Observer, Snapshot};
use ratatui::crossterm::event::{self, Event};
use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;
use std::time::Duration;
use terminal::Terminal;

#[derive(clap::Args)]
pub struct Args {
    /// The time between samples
    #[arg(long, value_name = "MS", default_value_t = 1000)]
    #[arg(value_parser = clap::value_parser!(u64).range(100..=60_000))]
    interval_ms: u64,
    #[command(flatten)]
    host: host::Choice,
}

enum News {
    Sample(Box<Result<Snapshot>>),
    Input(Event),
    Signal(i32),
    Failure(anyhow::Error),
}

pub fn run(args: &Args) -> Result<ExitCode> {
    ensure!(
        io::stdout().is_terminal(),
        "top needs a terminal; for a pipe or a file, use `gpufrac status`"
    );
    let host = args.host.open_for_caller()?;
    let signals = Signals::block(&[libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT]);
    let mut observer = Observer::new(host.folder.clone(), host.nvml());
    let interval = Duration::from_millis(args.interval_ms);
    let mut terminal = Terminal::take().context("cannot take over the terminal")?;

    // A driver that hangs holds up only the samples, never the keys.
    let (sender, news) = sync_channel(0);
    let mut pause = Duration::ZERO;
    report(&sender, move || {
        thread::sleep(std::mem::replace(&mut pause, interval));
        Some(News::Sample(observer.snapshot().into()))
    });
    report(&sender, move || signals.wait(Duration::from_secs(3600)).map(News::Signal));
    report(&sender, || Some(event::read().map_or_else(|e| News::Failure(e.into()), News::Input)));

    let mut app = App::new(interval);
    loop {
        terminal.0.draw(|frame| screen::draw(frame, &mut app))?;
        match news.recv()? {
            News::Sample(sample) => app.take_in(*sample),
            News::Input(Event::Key(key)) => match app.press(key) {
                Some(Request::Quit) => return Ok(ExitCode::SUCCESS),
                Some(Request::Suspend) => terminal.suspend()?,
                None => {}
            },
            // A resize needs only the next draw.
            News::Input(_) => {}
            News::Signal(signal) => return Ok(ExitCode::from(128 + u8::try_from(signal)?)),
            News::Failure(error) => return Err(error),
        }
    }
}

/// Passes on whatever `next` gives, from a thread that ends with the process.
fn report(sender: &SyncSender<News>, next: impl FnMut() -> Option<News> + Send + 'static) {
    let (sender, alarm) = (sender.clone(), sender.clone());
    let pass_on = || std::iter::repeat_with(next).flatten().try_for_each(move |n| sender.send(n));
    thread::spawn(move || {
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| pass_on().is_ok())).is_err() {
            let _ = alarm.send(News::Failure(anyhow!("top stopped on an internal error")));
        }
    });
}
