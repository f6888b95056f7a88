//! Users' own grants, on a machine whose every program loads the shim.

use super::*;
use gpufrac_tests::{PrivateRoot, gpufrac, shim};
use std::ffi::OsStr;
use std::fs;

const ALICE: u32 = 1001;
const BOB: u32 = 1002;
const CAROL: u32 = 1003;
const USERS: [(&str, u32); 3] = [("user:alice", ALICE), ("user:bob", BOB), ("user:carol", CAROL)];

struct Server {
    lab: Lab,
    root: PrivateRoot,
}

impl Server {
    /// Each user has `amounts` on the first GPU.
    fn new(amounts: &str) -> Option<Self> {
        let lab = Lab::new();
        let root = PrivateRoot::new(&lab.rig)?;
        fs::write(root.outside("/etc/ld.so.preload"), shim().to_str().unwrap()).unwrap();
        let server = Self { lab, root };
        server.grant(amounts, []);
        Some(server)
    }

    fn grant<const N: usize>(&self, amounts: &str, named: [Grant; N]) {
        let users = USERS.map(|(name, uid)| self.lab.grant_of(name, Some(uid), amounts));
        publish(&self.root.outside(Folder::SYSTEM), users.into_iter().chain(named));
    }

    fn program(&self, uid: u32, program: impl AsRef<OsStr>, settings: &str) -> Command {
        let mut command = self.lab.rig.tenant(program, &format!("DIR= {settings}"));
        self.root.enter_as(uid, command.env_remove("LD_PRELOAD"))
    }

    fn command(&self, uid: u32, settings: &str) -> Command {
        self.program(uid, &self.lab.probe, settings)
    }
}

#[test]
fn a_users_processes_share_their_grant_unasked_and_cannot_leave_it() {
    let Some(server) = Server::new("MEMORY=4000M") else { return };
    let mut first = open(&mut server.command(ALICE, ""));
    expect_info(&mut first, "quota=4000 tenant=user:alice");
    expect(&mut first, &[("nvml 0", "0 4000"), ("alloc 3000", "0")]);
    for settings in [
        "",
        "TENANT=mine MEMORY=9G",
        "TENANT=auto",
        "TENANT=user:bob",
        "DIR=/run/mine",
        "MODE=observe",
    ] {
        let mut other = open(&mut server.command(ALICE, settings));
        expect(&mut other, &[("alloc 2", "2"), ("open 1", "46")]);
        assert_eq!(server.lab.held_mib(&first, 0) + server.lab.held_mib(&other, 0), 4000);
        assert_eq!(other.stderr().matches("tenant user:alice ").count(), 2, "{}", other.stderr());
    }
    assert!(!server.root.outside("/run/mine").exists());
}

#[test]
fn a_users_variables_lower_one_program_and_not_their_others() {
    let Some(server) = Server::new("MEMORY=4000M") else { return };
    let [mut large, mut small] =
        ["", "MEMORY=1000M"].map(|it| open(&mut server.command(ALICE, it)));
    expect(&mut small, &[("alloc 502", "2"), ("alloc 500", "0")]);
    expect(&mut large, &[("alloc 2502", "2"), ("alloc 2500", "0")]);
}

#[test]
fn whoever_has_no_tenant_and_no_setting_is_kept_out_of_what_is_granted() {
    let Some(server) = Server::new("MEMORY=1000M") else { return };
    for uid in [2000, 900, 0] {
        server.grant("MEMORY=1000M", []);
        let mut other = open(&mut server.command(uid, ""));
        server
            .grant("MEMORY=1000M", [server.lab.grant_of("chat", None, "MEMORY=7000M COMPUTE=0.7")]);
        expect(&mut other, &[("alloc 2502", "2"), ("alloc 2500", "0"), ("nvml 0", "0 10480")]);
        expect_info(&mut other, "share=0.3");
        expect(&mut open(&mut server.command(0, "TENANT=chat")), &[("alloc 6500", "0")]);
    }
}

#[test]
fn neither_observing_nor_another_folder_leads_past_the_grants() {
    let Some(server) = Server::new("MEMORY=1000M") else { return };
    server.grant("MEMORY=1000M", [server.lab.grant_of("chat", None, "MEMORY=7000M")]);
    for settings in ["MODE=observe MEMORY=1000M", "DIR=/run/mine", "DIR=/run/mine MEMORY=9G"] {
        let mut other = open(&mut server.command(2000, settings));
        expect(&mut other, &[("total 0", "0 3000"), ("alloc 2502", "2"), ("alloc 2500", "0")]);
    }
}

#[test]
fn not_even_a_first_context_comes_out_of_what_is_granted() {
    let Some(server) = Server::new("MEMORY=1000M") else { return };
    server.grant("MEMORY=1000M", [server.lab.grant_of("chat", None, "MEMORY=9200M")]);
    let _first = open(&mut server.command(2000, ""));
    for settings in ["", "MEMORY=100M", "MEMORY=4G"] {
        let mut next = init(&mut server.command(2001, settings));
        expect(&mut next, &[("open 0", "2")]);
        assert_eq!(server.lab.held_mib(&next, 0), 0);
    }
}

#[test]
fn a_user_may_join_only_the_named_grants_that_are_open_to_them() {
    let Some(server) = Server::new("MEMORY=1000M") else { return };
    let job = server.lab.grant_of("job", Some(ALICE), "MEMORY=3000M");
    server.grant("MEMORY=1000M", [job, server.lab.grant_of("team", None, "MEMORY=2000M")]);
    let cases = [
        (ALICE, "TENANT=job", "quota=3000 tenant=job"),
        (BOB, "TENANT=job", "quota=1000 tenant=user:bob"),
        (BOB, "TENANT=team", "quota=2000 tenant=team"),
    ];
    let mut processes = cases.map(|(uid, settings, wanted)| {
        let mut process = open(&mut server.command(uid, settings));
        expect_info(&mut process, wanted);
        process
    });
    server.grant("MEMORY=1000M", []);
    expect(&mut processes[0], &[("alloc 502", "2"), ("alloc 500", "0")]);
}

#[test]
fn a_grant_is_set_aside_only_while_its_user_has_a_context() {
    let Some(server) = Server::new("MEMORY=4000M COMPUTE=0.3") else { return };
    let mut service = open(&mut server.command(900, "TENANT=service COMPUTE=1"));
    let mut alice = init(&mut server.command(ALICE, ""));
    expect_info(&mut service, "quota=10000 share=1");
    expect(&mut alice, &[("open 0", "0")]);
    expect_info(&mut service, "quota=6000 share=0.7");
    expect(&mut alice, &[("close 0", "0")]);
    expect_info(&mut service, "quota=10000 share=1");
    expect(&mut alice, &[("open 0", "0")]);
    expect(&mut service, &[("alloc 9000", "2")]);
    drop(alice);
    expect(&mut service, &[("alloc 9000", "0")]);
}

#[test]
fn a_user_who_finds_no_room_is_refused_until_another_leaves() {
    let cases =
        [("MEMORY=4000M", "other grants leave 1.95 GiB"), ("MEMORY=2G COMPUTE=0.4", "leave 0.2")];
    for (amounts, cause) in cases {
        let Some(server) = Server::new(amounts) else { return };
        let [alice, _bob] = [ALICE, BOB].map(|uid| open(&mut server.command(uid, "")));
        let mut carol = init(&mut server.command(CAROL, ""));
        expect(&mut carol, &[("open 0", "2")]);
        assert_eq!(server.lab.held_mib(&carol, 0), 0);
        assert_one_line(
            &carol.stderr(),
            &["user:carol was refused a place", cause, "gpufrac pick"],
        );
        open(&mut server.command(BOB, ""));
        drop(alice);
        expect(&mut carol, &[("open 0", "0"), ("alloc 1000", "0")]);
    }
}

#[test]
fn of_users_who_arrive_together_as_many_get_in_as_fit() {
    let Some(server) = Server::new("MEMORY=4000M") else { return };
    let mut users = USERS.map(|(_, uid)| init(&mut server.command(uid, "")));
    for _ in 0..100 {
        users.iter_mut().for_each(|user| user.send("open 0"));
        let answers = users.each_mut().map(Process::line);
        assert_eq!(answers.iter().filter(|answer| *answer == "0").count(), 2, "{answers:?}");
        for (user, _) in users.iter_mut().zip(answers).filter(|(_, answer)| answer == "0") {
            expect(user, &[("close 0", "0")]);
        }
    }
}

#[test]
fn root_system_users_and_our_own_commands_see_the_whole_card() {
    let Some(server) = Server::new("MEMORY=4000M") else { return };
    fs::write(server.root.outside("/etc/gpufrac/env"), "GPUFRAC_MEMORY=1000M").unwrap();
    for (uid, total) in
        [(0, "0 10000"), (999, "0 10000"), (65_534, "0 10000"), (ALICE, "0 1000"), (2000, "0 1000")]
    {
        expect(&mut init(&mut server.command(uid, "")), &[("total 0", total)]);
    }
    let card = |uid| {
        let status = Process::run(server.program(uid, gpufrac(), "").args(["status", "--json"]));
        let status: serde_json::Value = serde_json::from_str(&status.succeeded().stdout).unwrap();
        let gpus = status["gpus"].as_array().unwrap().iter();
        gpus.map(|gpu| gpu["memory_bytes"].as_u64().unwrap() >> 20).collect::<Vec<_>>()
    };
    assert_eq!(card(ALICE), [10_000, 10_000]);

    // A file that names a tenant is a container's, where root is the usual user.
    let contained = "GPUFRAC_MEMORY=1000M\nGPUFRAC_TENANT=auto";
    fs::write(server.root.outside("/etc/gpufrac/env"), contained).unwrap();
    expect(&mut init(&mut server.command(0, "")), &[("total 0", "0 1000")]);
}

#[test]
fn commands_that_need_a_table_apart_say_why_a_user_cannot_have_one() {
    let Some(server) = Server::new("MEMORY=4000M") else { return };
    for words in ["run --simulate --fraction 0.2 -- true", "demo", "bench"] {
        let refused = Process::run(server.program(ALICE, gpufrac(), "").args(words.split(' ')));
        assert!(!refused.status.success(), "{words}");
        assert_one_line(&refused.stderr, &["held to tenant user:alice"]);
    }
}

#[test]
fn grants_that_make_no_sense_never_leave_a_user_unlimited() {
    let Some(server) = Server::new("MEMORY=4000M") else { return };
    fs::write(server.root.outside("/run/gpufrac/grants"), "rubbish").unwrap();
    assert_cannot_start(&mut server.command(ALICE, ""), &["/run/gpufrac/grants"]);
    open(&mut server.command(0, ""));
}
