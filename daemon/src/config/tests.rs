use super::*;
use gpufrac_policy::Mode;

const EXAMPLE: &str = include_str!("../../../deploy/daemon.toml");

fn tenant(keys: &str) -> TenantConfig {
    Config::parse(&format!("[tenants.a]\n{keys}")).unwrap().tenants.remove(0)
}

fn error(text: &str) -> String {
    format!("{:#}", Config::parse(text).unwrap_err())
}

#[test]
fn every_key_is_read() {
    let read = tenant(
        "fraction = 0.5\nmemory = '4GiB'\ncompute = 'off'\ncompute_limit = '30%'\n\
         priority = 'High'\nmode = 'observe'\nswap = true\ngpu = [1, '2']\nowner = 'root'",
    );
    let amounts = Layer {
        fraction: "0.5".parse().ok(),
        memory: "4G".parse().ok(),
        compute: "off".parse().ok(),
        compute_limit: "0.3".parse().ok(),
        priority: Some(Priority::High),
        mode: Some(Mode::Observe),
        swap: "on".parse().ok(),
        ..Layer::default()
    };
    assert_eq!(read.amounts, amounts);
    assert_eq!(read.gpus, [GpuSelector::Index(1), GpuSelector::Index(2)]);
    assert_eq!((read.owner_uid, read.terms), (Some(0), Terms::default()));
    let terms = Terms {
        idle_timeout: Some(Duration::from_secs(5400)),
        on_idle: gpufrac_policy::OnIdle::Evict,
        max_time: Some(Duration::from_secs(2 * 86_400)),
        max_jobs: Some(3),
    };
    let keys =
        "fraction = 1\nidle_timeout = '1h 30m'\non_idle = 'evict'\nmax_time = '2d'\nmax_jobs = 3";
    assert_eq!(tenant(keys).terms, terms);
    assert_eq!(tenant("fraction = 1\nowner = 1234").owner_uid, Some(1234));
}

#[test]
fn a_fraction_reads_the_same_in_every_form() {
    for form in ["0.2", "+0.2", "2e-1", "0.2_0", "'0.2'", "\"20%\"", "' 4 / 20 '", "{ '*' = 0.2 }"]
    {
        let read = tenant(&format!("fraction = {form}"));
        assert_eq!(read.amounts.fraction, "0.2".parse().ok(), "{form}");
    }
}

#[test]
fn amounts_per_gpu_read_from_a_table_or_a_string() {
    let forms = ["memory = '0=4G,1=25%'", "memory = { 0 = 4_294_967_296, 1 = 0.25 }"];
    for form in forms.into_iter().chain(["memory.0 = '4G'\nmemory.1 = '1/4'"]) {
        assert_eq!(tenant(form).amounts.memory, "0=4GiB,1=0.25".parse().ok(), "{form}");
    }
}

#[test]
fn slices_are_parts_of_the_total_wherever_that_stands() {
    let config = Config::parse("tenants.a.slices = 4\nslices = 20").unwrap();
    assert_eq!(config.tenants[0].amounts.fraction, "0.2".parse().ok());
}

#[test]
fn tenants_keep_the_files_order() {
    let config = Config::parse("[tenants]\nb.memory = '1G'\na.memory = '1G'\nb.gpu = 0").unwrap();
    let order: Vec<_> = config.tenants.iter().map(|it| (it.name.as_str(), it.line)).collect();
    assert_eq!(order, [("b", 2), ("a", 3)]);
}

#[test]
fn a_user_is_in_the_first_group_that_has_them_else_in_everyones() {
    let config = Config::parse("groups.'*'.max_compute = 1.5\ngroups.root.max_compute = '20%'");
    let max = |uid| config.as_ref().unwrap().group_of(uid).unwrap().max_compute;
    assert_eq!((max(0), max(54321)), (Some(200_000_000), Some(1_500_000_000)));
}

#[test]
fn a_reserve_is_a_size_or_nothing() {
    assert_eq!(Config::parse("[tenants]").unwrap(), Config::default());
    for (form, bytes) in [("'1GiB'", 1 << 30), ("0", 0), ("'0 GiB'", 0)] {
        assert_eq!(Config::parse(&format!("reserve = {form}")).unwrap().reserve, Bytes(bytes));
    }
}

#[test]
fn windows_line_ends_and_a_byte_order_mark_change_nothing() {
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let plain = Config::parse(EXAMPLE).unwrap();
    assert_eq!(plain.tenants.len(), 3);
    assert_eq!(Config::parse(&windows(EXAMPLE)).unwrap(), plain);
    for bad in ["reserve = 3\n", "[tenants.a]\n\nfraction = 2\n"] {
        assert_eq!(error(&windows(bad)), error(bad));
    }
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let cases = [
        ("[tenants.a]\nfracton = 0.2", "line 2: unknown key \"fracton\": expected fraction,"),
        ("[tenant.a]\nfraction = 0.2", "line 1: unknown key \"tenant\""),
        ("[tenants.a]\nfraction = 1\nreserve = '1G'", "line 3: unknown key \"reserve\""),
        ("[tenants.a]\n\nfraction = 20", "line 3: `fraction = 20` is not valid: expected a fr"),
        ("[tenants.a]\nfraction = ''", "line 2: `fraction = ''` is not valid"),
        ("[tenants.a]\nfraction = nan", "line 2: `fraction = nan` is not valid"),
        ("[tenants.a]\nfraction = {}", "line 2: `fraction = {}` is not valid"),
        ("[tenants.a]\nmemory = 4096", "line 2: `memory = 4096` is not valid: expected a size"),
        ("[tenants.a]\nswap = 1", "line 2: `swap = 1` is not valid: expected true or false"),
        ("[tenants.a]\nmemory = true", "line 2: `memory = true` is not valid"),
        ("[tenants.a.memory]\n0 = '1G'\n1 = '1G,2=1G'", "line 3: `1 = '1G,2=1G'` is not valid"),
        ("[tenants.a]\nfraction = 1\ngpu = [\n0,\n-1]", "line 5: `-1]` is not valid"),
        ("[tenants.a]\nfraction = 1\ngpu = []", "line 3: `gpu = []` is not valid"),
        ("[tenants.a]\nfraction = 1\nowner = 'no one'", "line 3: `owner = 'no one'` is not"),
        ("[tenants.a]\npriority = 'low'", "line 1: tenant a has no amount"),
        ("[tenants.auto]\nfraction = 1", "line 1: `[tenants.auto]` is not valid"),
        ("[tenants]\na = 0.2", "line 2: `a = 0.2` is not valid: expected a [tenants.NAME]"),
        ("[[tenants]]\nname = 'a'", "line 1: `[[tenants]]` is not valid"),
        ("tenants.a.fraction = 1\ntenants.'a '.fraction = 1", "line 2: tenant a is already on"),
        ("[tenants.a]\nfraction = 1\n[tenants.a]", "line 3: `[tenants.a]` is not valid TOML"),
        ("tenants.a.slices = 4", "line 1: `tenants.a.slices = 4` is not valid: expected the total"),
        ("slices = 20\ntenants.a.slices = 21", "line 2: `tenants.a.slices = 21` is not valid"),
        ("slices = 2\n[tenants.a]\nslices = 1\nfraction = 1", "line 4: `fraction = 1` is not"),
        ("[tenants.'user:a']\nfraction = 1", "line 1: `[tenants.'user:a']` is not valid"),
        ("[groups.'no such']", "line 1: `[groups.'no such']` is not valid: expected the name of"),
        ("[groups.root]\nmax_memroy = 1", "line 2: unknown key \"max_memroy\""),
        ("[groups.'*']\nmemory = '1G'", "line 1: only a Unix group's members get tenants"),
        ("[groups.root]\nowner = 0", "line 2: `owner = 0` is not valid: expected this key only"),
        ("[tenants.a]\nmax_compute = 1", "line 2: `max_compute = 1` is not valid: expected this"),
        ("metrics = ['off']", "line 1: `metrics = ['off']` is not valid: expected a [metrics]"),
        ("[reserve]\nsize = 1", "line 1: `[reserve]` is not valid: expected a size"),
        ("tenants = 1", "line 1: `tenants = 1` is not valid: expected a [tenants.NAME]"),
        ("state_dir = 'state'", "line 1: `state_dir = 'state'` is not valid"),
        ("[metrics]\nlisten = 9747", "line 2: `listen = 9747` is not valid"),
        (
            "[groups.root]\nidle_timeout = 30",
            "line 2: `idle_timeout = 30` is not valid: expected a t",
        ),
        ("[groups.root]\nmax_time = '0s'", "line 2: `max_time = '0s'` is not valid"),
        ("[groups.root]\nmax_jobs = -1", "line 2: `max_jobs = -1` is not valid"),
        (
            "[groups.root]\non_idle = 'evict'",
            "line 2: `on_idle = 'evict'` is not valid: expected an i",
        ),
        ("placement = 'even'", "line 1: `placement = 'even'` is not valid: expected spread, pack"),
        ("# nothing\n", "it is empty"),
        ("reserve =\u{a0}'1G'", "line 1: `reserve =\\u{a0}'1G'` is not valid TOML"),
        ("reserve = '10%'", "line 1: `reserve = '10%'` is not valid"),
    ];
    for (text, wanted) in cases {
        assert!(error(text).starts_with(wanted), "{text}\n{}", error(text));
    }
    let keys = error("[tenants.a]\nzz = 1");
    assert!(keys.contains("instance, owner (in a tenant), or in a group max_memory,"), "{keys}");
}

#[test]
fn a_value_without_its_quotes_is_told_so() {
    for value in ["20%", "4/20", "4GiB", "off"] {
        let error = error(&format!("[tenants.a]\ncompute = {value}"));
        assert!(error.starts_with("line 2: ") && error.ends_with("need quotes"), "{error}");
    }
}

#[test]
fn errors_stay_short_and_plain() {
    let long = "x".repeat(10_000);
    for text in [
        "\"\\u001b[2J\" = 1",
        "a = \x1b[2J",
        &format!("{long} = 1"),
        &long,
        &format!("mig = \"\\n{long}\""),
    ] {
        let error = error(text);
        assert!(error.len() < 400 && !error.contains(char::is_control), "{error:?}");
    }
}

#[test]
fn an_endless_file_is_refused() {
    let error = Config::read(Path::new("/dev/zero")).unwrap_err();
    assert_eq!(error.to_string(), "a config may be 1 MiB at most");
}
