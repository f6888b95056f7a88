use super::app::App;
use super::screen;
use gpufrac_host::snapshot::{
    GpuStatus, ProcessStatus, ProcessSwap, Snapshot, TenantStatus, TenantSwap, UnmanagedProcess,
};
use gpufrac_policy::swap::Residence;
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::KeyCode;
use std::time::Duration;

fn tenant(name: &str, received: f64) -> TenantStatus {
    let process = |pid| ProcessStatus { pid, used_bytes: 1 << 29, ..ProcessStatus::default() };
    TenantStatus {
        id: name.into(),
        name: name.into(),
        promised_share: Some(0.2),
        received_share: Some(received),
        borrowed_share: Some((received - 0.2).max(0.0)),
        throttled_share: Some(0.25),
        used_bytes: 3 << 29,
        quota_bytes: Some(4 << 30),
        processes: (7000..7040).map(process).collect(),
        ..TenantStatus::default()
    }
}

fn snapshot(gpus: u32, tenants: &[TenantStatus]) -> Snapshot {
    let gpu = |index| GpuStatus {
        uuid: format!("GPU-{index}"),
        index: Some(index),
        memory_bytes: Some(80 << 30),
        power_watts: Some(312.4),
        power_limit_watts: Some(700.0),
        tenants: tenants.into(),
        unmanaged: Some(vec![UnmanagedProcess { pid: 99, ..UnmanagedProcess::default() }]),
        ..GpuStatus::default()
    };
    Snapshot { gpus: (0..gpus).map(gpu).collect(), ..Snapshot::default() }
}

fn app(gpus: u32, tenants: &[TenantStatus]) -> App {
    let mut app = App::new(Duration::from_secs(1));
    app.take_in(Ok(snapshot(gpus, tenants)));
    app
}

fn drawn(app: &mut App, width: u16, height: u16) -> String {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| screen::draw(frame, app)).unwrap();
    if width == 0 { String::new() } else { terminal.backend().to_string() }
}

/// The words and figures of the selected row.
fn selected(app: &mut App) -> String {
    let screen = drawn(app, 80, 24);
    let row = screen.lines().find_map(|line| line.split_once('▸')).expect(&screen).1;
    let words = row.split_whitespace().filter(|word| word.is_ascii());
    words.collect::<Vec<_>>().join(" ")
}

fn press(app: &mut App, keys: &[KeyCode]) {
    keys.iter().for_each(|key| assert!(app.press((*key).into()).is_none()));
}

#[test]
fn a_row_has_every_figure_at_80_columns_and_a_missing_reading_is_not_zero() {
    let fresh = TenantStatus { received_share: None, throttled_share: None, ..tenant("new", 0.0) };
    let mut app = app(1, &[tenant("chat", 0.5), fresh]);
    assert_eq!(selected(&mut app), "in all 50% 40% 3.0 / 80.0");
    assert!(drawn(&mut app, 80, 24).contains("312 of 700 W"));
    let wanted = ["chat 50% 20% +30% 25% 1.5 / 4.0", "new - 20% 1.5 / 4.0", "unmanaged - - -"];
    for row in wanted {
        press(&mut app, &[KeyCode::Down]);
        assert_eq!(selected(&mut app), row);
    }
}

#[test]
fn what_is_swapped_out_counts_against_its_quota_but_not_against_the_card() {
    assert!(!drawn(&mut app(1, &[tenant("chat", 0.5)]), 80, 24).contains("OUT"));
    let swap = TenantSwap { swapped_out_bytes: 3 << 29, swap_outs: 1, ..TenantSwap::default() };
    let mut away = TenantStatus { swap: Some(swap), ..tenant("away", 0.0) };
    away.processes[0].swap =
        Some(ProcessSwap { residence: Residence::SwappedOut, ..<_>::default() });
    let mut app = app(1, &[away, tenant("chat", 0.5)]);
    assert_eq!(selected(&mut app), "in all 50% 40% 1.5 / 80.0 1.5");
    press(&mut app, &[KeyCode::Down]);
    assert_eq!(selected(&mut app), "away 0% 20% 25% 1.5 / 4.0 1.5");
    let screen = drawn(&mut app, 80, 24);
    for wanted in ["OUT", "□□─", "swaps: 1 out and 0 in", "swapped out: "] {
        assert!(screen.contains(wanted), "{wanted}\n{screen}");
    }
}

#[test]
fn the_selection_follows_its_tenant_and_then_falls_back_on_its_gpu() {
    let mut app = app(2, &[tenant("a", 0.1), tenant("b", 0.3)]);
    press(&mut app, &[KeyCode::Tab, KeyCode::Down, KeyCode::Char('s')]);
    assert!(selected(&mut app).starts_with("a 10%"));
    press(&mut app, &[KeyCode::Up]);
    assert!(selected(&mut app).starts_with("b 30%"));
    app.take_in(Ok(snapshot(2, &[tenant("a", 0.1)])));
    assert!(selected(&mut app).starts_with("in all"));
    assert!(drawn(&mut app, 80, 24).contains("GPU-1"));
}

#[test]
fn every_tenant_and_process_of_a_crowd_can_be_reached() {
    let tenants: Vec<_> = (10..42).map(|n| tenant(&format!("t{n}"), 0.03)).collect();
    let mut app = app(2, &tenants);
    press(&mut app, &[KeyCode::Tab]);
    for tenant in &tenants {
        press(&mut app, &[KeyCode::Down]);
        assert!(selected(&mut app).starts_with(&tenant.name));
    }
    assert!(!drawn(&mut app, 80, 24).contains("7039"));
    press(&mut app, &[KeyCode::Enter, KeyCode::End]);
    assert!(drawn(&mut app, 80, 24).contains("7039"));
}

#[test]
fn a_failed_sample_keeps_the_last_one_and_says_so() {
    let mut app = app(1, &[tenant("chat", 0.5)]);
    app.take_in(Err(anyhow::anyhow!("the grants are damaged")));
    let screen = drawn(&mut app, 80, 24);
    assert!(screen.contains("Not up to date: the grants are damaged") && screen.contains("chat"));
}

#[test]
fn every_view_is_drawn_at_any_size() {
    let huge = TenantStatus { used_bytes: u64::MAX, quota_bytes: Some(0), ..tenant("x", 1.0) };
    let mut app = app(2, &[huge, tenant(&"模".repeat(42), 0.0)]);
    for key in [KeyCode::Down, KeyCode::Down, KeyCode::Enter, KeyCode::Char('?')] {
        press(&mut app, &[key]);
        for width in [0, 1, 2, 5, 20, 60, 80, 200] {
            for height in [0, 1, 2, 3, 4, 12, 19, 24, 60] {
                let screen = drawn(&mut app, width, height);
                assert!(width < 20 || height < 12 || screen.contains("gpufrac"), "{screen}");
            }
        }
    }
}
