//! What `top` knows and what the user has chosen.

use super::history::History;
use super::subject::{Key, Subject};
use anyhow::Result;
use gpufrac_host::snapshot::{Snapshot, TenantStatus};
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use std::cmp::Reverse;
use std::time::Duration;

const PAGE: isize = 10;

#[derive(Default)]
pub struct App {
    pub interval: Duration,
    /// The last one that could be taken.
    pub snapshot: Option<Snapshot>,
    /// Why the latest could not.
    pub error: Option<String>,
    pub history: History,
    pub view: View,
    pub order: Order,
    selected: Key,
    /// The first line that shows, in the list and in the processes. Drawing bounds them.
    pub list_scroll: usize,
    pub process_scroll: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum View {
    #[default]
    List,
    Details,
    Help,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Order {
    #[default]
    Name,
    Share,
    Memory,
}

pub enum Request {
    Quit,
    Suspend,
}

impl App {
    pub fn new(interval: Duration) -> Self {
        Self { interval, ..Self::default() }
    }

    pub fn take_in(&mut self, sample: Result<Snapshot>) {
        self.error = sample.as_ref().err().map(|error| format!("{error:#}"));
        if let Ok(snapshot) = sample {
            self.history.record(&snapshot);
            self.snapshot = Some(snapshot);
            self.sort();
        }
    }

    /// In the order shown.
    pub fn subjects(&self) -> impl Iterator<Item = Subject<'_>> {
        self.snapshot.iter().flat_map(|snapshot| &snapshot.gpus).flat_map(Subject::all_on)
    }

    pub fn has_swapping(&self) -> bool {
        self.snapshot.iter().flat_map(|it| &it.gpus).any(|gpu| gpu.swapped_out_bytes().is_some())
    }

    /// The selection follows a tenant as rows move, and falls back on its GPU when it leaves.
    pub fn selected(&self) -> Option<Subject<'_>> {
        (self.subjects().find(|subject| subject.key() == self.selected))
            .or_else(|| self.subjects().find(|subject| subject.gpu.uuid == self.selected.gpu))
            .or_else(|| self.subjects().next())
    }

    pub fn press(&mut self, key: KeyEvent) -> Option<Request> {
        let is_control = key.modifiers.contains(KeyModifiers::CONTROL);
        match key.code {
            KeyCode::Char('c') if is_control => return Some(Request::Quit),
            KeyCode::Char('z') if is_control => return Some(Request::Suspend),
            KeyCode::Char('q' | 'Q') => return Some(Request::Quit),
            _ if self.view == View::Help => self.view = View::List,
            KeyCode::Char('?' | 'h') | KeyCode::F(1) => self.view = View::Help,
            KeyCode::Enter if self.view == View::List => self.view = View::Details,
            KeyCode::Enter | KeyCode::Esc => (self.view, self.process_scroll) = (View::List, 0),
            KeyCode::Up | KeyCode::Char('k') => self.step(-1),
            KeyCode::Down | KeyCode::Char('j') => self.step(1),
            KeyCode::PageUp => self.step(-PAGE),
            KeyCode::PageDown => self.step(PAGE),
            KeyCode::Home | KeyCode::Char('g') => self.step(isize::MIN),
            KeyCode::End | KeyCode::Char('G') => self.step(isize::MAX),
            KeyCode::Tab => self.next_gpu(),
            KeyCode::Char('s') => {
                self.order = match self.order {
                    Order::Name => Order::Share,
                    Order::Share => Order::Memory,
                    Order::Memory => Order::Name,
                };
                self.sort();
            }
            _ => {}
        }
        None
    }

    fn step(&mut self, rows: isize) {
        if self.view == View::Details {
            self.process_scroll = self.process_scroll.saturating_add_signed(rows);
            return;
        }
        let keys: Vec<_> = self.subjects().map(Subject::key).collect();
        let selected = self.selected().map(Subject::key);
        if let Some(from) = keys.iter().position(|key| Some(key) == selected.as_ref()) {
            self.selected = keys[from.saturating_add_signed(rows).min(keys.len() - 1)].clone();
        }
    }

    fn next_gpu(&mut self) {
        let Some(from) = self.selected() else { return };
        let is_here = |subject: &Subject| subject.gpu.uuid == from.gpu.uuid;
        let next = self.subjects().skip_while(|s| !is_here(s)).find(|s| !is_here(s));
        self.selected = next.map(Subject::key).unwrap_or_default();
    }

    fn sort(&mut self) {
        let received = |tenant: &TenantStatus| tenant.received_share.unwrap_or(-1.0);
        for gpu in self.snapshot.iter_mut().flat_map(|snapshot| &mut snapshot.gpus) {
            gpu.tenants.sort_by(|a, b| (&a.name, &a.id).cmp(&(&b.name, &b.id)));
            match self.order {
                Order::Name => {}
                Order::Share => gpu.tenants.sort_by(|a, b| received(b).total_cmp(&received(a))),
                Order::Memory => gpu.tenants.sort_by_key(|tenant| Reverse(tenant.used_bytes)),
            }
        }
    }
}
