//! What has nothing to do with limits goes on as it would without the shim.

use super::*;

#[test]
fn a_program_that_never_uses_cuda_gets_no_output_thread_or_file() {
    let rig = Rig::default();
    let count_threads = ["-c", "set -- /proc/$$/task/*; echo $#"];
    let python = ["-c", "import ctypes, os, ssl; print(len(os.listdir('/proc/self/task')))"];
    let programs =
        [("true", &[][..], ""), ("bash", &count_threads, "1\n"), ("python3", &python, "1\n")];
    for (program, arguments, output) in programs {
        if !Command::new(program).args(arguments).output().is_ok_and(|bare| bare.status.success()) {
            eprintln!("skipped: no {program} here");
            continue;
        }
        for (settings, bind_now) in [(QUOTA, ""), (QUOTA, "1"), ("MEMORY=rubbish", "")] {
            let mut command = rig.tenant(program, settings);
            command.args(arguments).env_remove("LD_LIBRARY_PATH").env("LD_BIND_NOW", bind_now);
            let finished = Process::run(&mut command).succeeded();
            assert_eq!((&*finished.stdout, &*finished.stderr), (output, ""), "{program}");
        }
    }
    assert!(!rig.table_dir().exists());
}

#[test]
fn with_no_setting_the_shim_is_inert() {
    let rig = Rig::default();
    let program = linked_program(&rig);
    let inert = Process::run(&mut rig.tenant(&program, "")).succeeded();
    assert_eq!(inert.stdout, Process::run(&mut rig.bare(&program)).succeeded().stdout);
    assert_eq!(inert.stderr, "");
    assert!(!rig.table_dir().exists());
}

#[test]
fn rtld_next_finds_the_next_library_wherever_the_shim_stands() {
    let rig = Rig::default();
    let program = rig.compile("loader/lookups", &[]);
    let tracers =
        ["first", "second"].map(|name| library(&rig, "tracer", &[&format!("-DNAME=\"{name}\"")]));
    for place in 0..=tracers.len() {
        let mut preload = tracers.to_vec();
        preload.insert(place, shim());
        let mut command = rig.tenant(&program, QUOTA);
        command.env("LD_PRELOAD", std::env::join_paths(preload).unwrap()).arg("libc.so.6");
        assert_eq!(Process::run(&mut command).succeeded().stdout, "first second ".repeat(3) + "\n");
    }
}

#[test]
fn dlsym_and_dlerror_say_what_they_would_without_the_shim() {
    let rig = Rig::default();
    let program = rig.compile("loader/lookups", &[]);
    let others = ["cudnnCreate", "curl_easy_init", "cuserid", "puts", "cuNoSuchFunction", ""];
    let drivers = [
        "cuInit",
        "cuMemAlloc_v2",
        "cuLaunchKernel_ptsz",
        "cuDeviceGetCount",
        "nvmlDeviceGetMemoryInfo",
    ];
    // With no driver, with a whole one, and with one that lacks nearly everything.
    let partial = library(&rig, "stub", &["-Wl,-soname,libcuda.so.1"]);
    for library in ["libc.so.6", "libcuda.so.1", partial.to_str().unwrap()] {
        let [bare, preloaded] =
            [rig.bare(&program), rig.tenant(&program, QUOTA)].map(|mut command| {
                Process::run(command.arg(library).args(others).args(drivers)).succeeded()
            });
        assert!(bare.stdout.contains("cudnnCreate 0 absent: : undefined symbol: cudnnCreate"));
        assert_eq!((preloaded.stdout, preloaded.stderr), (bare.stdout, bare.stderr), "{library}");
    }
}
