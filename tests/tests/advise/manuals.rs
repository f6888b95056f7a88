//! Shell completions and the manual page.

use super::*;
use gpufrac_settings::VARIABLES;

#[test]
fn bash_completes_commands_and_flags_but_nothing_hidden() {
    let script = r#"source <("$0" completions bash)
        COMP_WORDS=(gpufrac "$@") COMP_CWORD=$#
        _gpufrac gpufrac "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}""#;
    let complete = |words: &[&str]| {
        let mut bash = Command::new("bash");
        Process::run(bash.args(["-c", script]).arg(gpufrac()).args(words)).succeeded().stdout
    };
    assert_eq!(complete(&["doc"]), "doctor\n");
    assert_eq!(complete(&["advise", "--du"]), "--duration\n");
    assert_eq!(complete(&["lo"]) + &complete(&["pro"]), "\n\n");
    assert!(!complete(&["doctor", ""]).contains("driver"));
}

#[test]
fn the_manual_has_every_command_and_setting() {
    let rig = Rig::default();
    let [page, help] =
        ["man", "help"].map(|it| Process::run(&mut cli(&rig, it)).succeeded().stdout);
    let commands = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands: Vec<_> = commands.map_while(|line| line.split_whitespace().next()).collect();
    assert!(commands.len() > 10, "{help}");
    for command in commands.into_iter().filter(|name| *name != "help").chain(["preload enable"]) {
        assert!(page.contains(&format!(".SS \"gpufrac {command}\"")), "no {command}");
    }
    for variable in VARIABLES {
        assert!(page.contains(&format!(".B {variable}\n")), "no {variable}");
    }
    assert!(!page.contains("probe"));
}
