use super::app::App;
use super::screen;
use gpufrac_host::snapshot::{
    GpuStatus, ProcessStatus, ProcessSwap, QueuedJob, Setting, SettingSource, Snapshot,
    TenantSettings, TenantStatus, TenantSwap, UnmanagedProcess,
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
        idle_seconds: Some(0.0),
        settings: TenantSettings {
            compute: Setting { value: Some(0.2), source: SettingSource::Grant },
            ..TenantSettings::default()
        },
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
    let screen = drawn(app, 100, 24);
    let row = screen.lines().find_map(|line| line.split_once('▸')).expect(&screen).1;
    let words = row.split_whitespace().filter(|word| word.is_ascii());
    words.collect::<Vec<_>>().join(" ")
}

fn press(app: &mut App, keys: &[KeyCode]) {
    keys.iter().for_each(|key| assert!(app.press((*key).into()).is_none()));
}

#[test]
fn a_row_has_every_figure_and_a_missing_reading_is_not_zero() {
    let fresh = TenantStatus { received_share: None, throttled_share: None, ..tenant("new", 0.0) };
    let mut app = app(1, &[tenant("chat", 0.5), fresh]);
    assert_eq!(selected(&mut app), "GPU 0 50% busy 3.0 / 80.0 GiB 312 of 700 W");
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
    assert_eq!(selected(&mut app), "GPU 0 50% busy 1.5 / 80.0 GiB 1.5 out 312 of 700 W");
    press(&mut app, &[KeyCode::Down]);
    assert_eq!(selected(&mut app), "away 0% 20% 25% 1.5 / 4.0 1.5");
    let screen = drawn(&mut app, 100, 24);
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
    assert!(selected(&mut app).starts_with("GPU 1"));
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
fn four_gpus_with_twelve_students_and_a_queue_fit_80_by_24() {
    let student = |number: u32| {
        let user = format!("stud{number:02}");
        let mut tenant = tenant(&format!("user:{user}"), 0.3);
        tenant.processes[0].command_line = Some(vec!["python".into(), "train.py".into()]);
        tenant.settings.compute = Setting::default();
        TenantStatus { user: Some(user), idle_seconds: Some(9000.0), ..tenant }
    };
    let job = |position| QueuedJob {
        position,
        name: format!("sweep-{position}"),
        uid: 7,
        user: "carol".into(),
        pid: None,
        command_line: Some(["gpufrac", "run", "--wait", "--", "./sweep"].map(String::from).into()),
        priority: gpufrac_api::Text(<_>::default()),
        request: serde_json::from_str(r#"{"memory": "20GiB"}"#).unwrap(),
        waited_seconds: 600.0,
        waiting_for: gpufrac_api::Wait::Room,
        waiting_because: String::new(),
        awaits: Vec::new(),
    };
    let mut lab = Snapshot { queue: Some((1..=4).map(job).collect()), ..snapshot(4, &[]) };
    for (gpu, first) in lab.gpus.iter_mut().zip([0, 3, 6, 9]) {
        gpu.tenants = (first..first + 3).map(student).collect();
        (gpu.unmanaged, gpu.grantable_bytes) = (Some(Vec::new()), Some(16 << 30));
    }
    let mut app = App::new(Duration::from_secs(1));
    app.take_in(Ok(lab));
    let screen = drawn(&mut app, 80, 24);
    let words =
        |line: &str| Vec::from_iter(line.split_whitespace().filter(|it| it.is_ascii())).join(" ");
    let lines: Vec<_> = screen.lines().map(words).collect();
    let students = (0..12)
        .map(|n| format!("user:stud{n:02} stud{n:02} 30% rest 2h 1.5 / 4.0 python train.py"));
    let jobs = (1..=4).map(|n| format!("sweep-{n} carol 10m for room: memory 20 GiB ./sweep"));
    for wanted in students.chain(jobs) {
        assert!(lines.contains(&wanted), "{wanted}\n{screen}");
    }
    assert_eq!(screen.matches("16 GiB to grant").count(), 4, "{screen}");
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
