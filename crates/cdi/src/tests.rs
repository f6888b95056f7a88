use super::*;
use tempfile::TempDir;

fn device(name: &str, tenant: &str) -> Device {
    let settings = vec![("GPUFRAC_TENANT", tenant.into())];
    Device { name: name.into(), gpus: Vec::new(), settings, variables: Vec::new() }
}

fn write(dir: &TempDir, devices: Vec<Device>) -> Result<Option<PathBuf>> {
    let (shim, table) = ("/host/shim.so".into(), Folder::locate(Some("/host/table".as_ref())));
    Spec { kind: "gpufrac.io/tenant".into(), shim, table, devices }.write(dir.path(), "test")
}

fn count(dir: impl AsRef<Path>) -> usize {
    fs::read_dir(dir).unwrap().count()
}

#[test]
fn a_device_mounts_a_settings_file_that_names_its_tenant() {
    let dir = TempDir::new().unwrap();
    let path = write(&dir, vec![device("a.1", "team #1's")]).unwrap().unwrap();
    let spec: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let mount = &spec["devices"][0]["containerEdits"]["mounts"][0];
    assert_eq!(mount["containerPath"], FILE);
    let text = fs::read_to_string(mount["hostPath"].as_str().unwrap()).unwrap();
    let settings = Layer::from_file(&text).unwrap();
    assert_eq!(settings.tenant, "team #1's".parse().ok());
    assert_eq!(settings.dir.unwrap(), Path::new(Folder::SYSTEM));
}

#[test]
fn a_new_spec_leaves_nothing_of_the_old_one() {
    let dir = TempDir::new().unwrap();
    write(&dir, vec![device("a", "a"), device("b", "b")]).unwrap();
    write(&dir, vec![device("b", "b")]).unwrap();
    assert_eq!(count(dir.path().join("test.d")), 2);
    assert_eq!(write(&dir, Vec::new()).unwrap(), None);
    assert_eq!(count(&dir), 0);
}

#[test]
fn a_bad_name_or_setting_writes_nothing() {
    let dir = TempDir::new().unwrap();
    for name in ["", "../a", "a b", "-a", "a.", "a=b", "über"] {
        assert!(write(&dir, vec![device(name, "a")]).is_err(), "{name:?}");
    }
    for tenant in ["a\"\nGPUFRAC_MODE=\"observe", "a\x1bb"] {
        assert!(write(&dir, vec![device("a", tenant)]).is_err(), "{tenant:?}");
    }
    assert_eq!(count(&dir), 0);
}
