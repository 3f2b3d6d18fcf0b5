//! What the binary says of itself.

use crate::rig::{leeway, run};

#[tokio::test]
async fn each_command_has_help_with_an_example() {
    for command in ["help", "batch", "serve", "jobs", "check", "inspect", "simulate"] {
        let help = run(leeway().arg(command).args((command != "help").then_some("--help"))).await;
        assert!(help.code == Some(0) && help.stdout.contains("\nExample"), "{command}");
    }
    let version = run(leeway().arg("--version")).await.stdout;
    assert_eq!(version.trim(), format!("leeway {}", env!("CARGO_PKG_VERSION")));
    assert!(run(leeway().args(["completions", "bash"])).await.stdout.contains("--max-spend"));
}

#[tokio::test]
async fn no_color_is_respected() {
    let mut command = leeway();
    command.arg("--help").env("CLICOLOR_FORCE", "1");
    assert!(run(&mut command).await.stdout.contains('\x1b'));
    assert!(!run(command.env("NO_COLOR", "1")).await.stdout.contains('\x1b'));
}
