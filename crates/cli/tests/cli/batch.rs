use serde_json::json;

use crate::rig::{Folder, Provider, answer, failure, line, run};

const KEY: &str = "a-secret-key";

#[tokio::test]
async fn each_line_gets_its_answer_and_the_summary_adds_them_up() {
    for suffix in ["", "/v1", "/v1/"] {
        let (folder, provider) = (Folder::with_lines(30), Provider::healthy().await);
        let ended = run(&mut folder.batch(&["--url", &format!("{}{suffix}", provider.url)])).await;
        ended.expect(0, "tokens: 90 in (0 cached), 120 out");
        ended.expect(0, "latency: p50");
        folder.expect_all_answered(30);
        assert!(provider.seen().iter().all(|call| call.parts.uri == "/v1/chat/completions"));
    }
}

#[tokio::test]
async fn files_are_read_as_people_save_them() {
    let clean = line(0) + &line(1);
    let utf_16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        format!("\n  {}\n\n{}", line(0), line(1).trim()),
        clean.replace("POST", "post"),
    ];
    for input in texts.map(String::into_bytes).into_iter().chain([utf_16]) {
        let (folder, provider) = (Folder::with_input(input), Provider::healthy().await);
        run(&mut folder.batch(&["--url", &provider.url])).await.expect(0, "2 succeeded");
        folder.expect_all_answered(2);
    }
}

#[tokio::test]
async fn bad_lines_are_named_before_anything_is_paid_for() {
    let elsewhere = line(4).replace("/v1", "http://elsewhere.invalid/v1");
    let input = [line(0), "\n{\"custom_id\":\"private\n".into(), line(0), "{}\n".into(), elsewhere];
    let (folder, provider) = (Folder::with_input(input.concat()), Provider::healthy().await);
    let ended = run(&mut folder.batch(&["--url", &provider.url])).await;
    for problem in [
        "line 3: not valid JSON",
        "line 4: custom_id \"0\" is already used on line 1",
        "line 5: `custom_id` is missing",
        "line 6: `url` must be a path",
    ] {
        ended.expect(2, problem);
    }
    assert!(provider.seen().is_empty() && !folder.path("out").exists());
    assert!(!ended.stderr.contains("private"));
}

#[tokio::test]
async fn a_key_is_sent_only_when_asked_for_and_in_the_providers_own_header() {
    for (path, query, named, expected) in [
        ("/v1/chat/completions", "", false, None),
        ("/v1/chat/completions", "", true, Some(("authorization", format!("Bearer {KEY}")))),
        ("/v1/messages", "", true, Some(("x-api-key", KEY.into()))),
        (
            "/chat/completions",
            "/openai/deployments/d?api-version=1",
            true,
            Some(("api-key", KEY.into())),
        ),
    ] {
        let folder = Folder::with_input(line(0).replace("/v1/chat/completions", path));
        let provider = Provider::healthy().await;
        let mut command = folder.batch(&["--url", &format!("{}{query}", provider.url)]);
        command.env("OPENAI_API_KEY", KEY).env("MINE", KEY);
        run(command.args(named.then_some("--api-key-env=MINE"))).await.expect(0, "1 succeeded");

        let headers = &provider.seen()[0].parts.headers;
        let fields =
            headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap().to_owned()));
        let with_key: Vec<_> = fields.filter(|(_, value)| value.contains(KEY)).collect();
        assert_eq!(with_key, Vec::from_iter(expected));
        assert_eq!(headers.contains_key("anthropic-version"), path == "/v1/messages");
    }
}

#[tokio::test]
async fn a_spent_account_or_a_refused_key_stops_the_run_within_a_few_calls() {
    for (status, error, said) in [
        (429, json!({"code": "insufficient_quota"}), "quota or credit is spent"),
        (401, json!({"message": format!("{KEY} is wrong")}), "refused the API key"),
        (403, json!({"message": format!("{KEY} is wrong")}), "refused the API key"),
    ] {
        let provider = Provider::start(move |_, _| failure(status, error.clone())).await;
        let folder = Folder::with_lines(2_000);
        let mut command = folder.batch(&["--url", &provider.url, "--api-key-env", "MINE"]);
        let ended = run(command.env("MINE", KEY)).await;
        ended.expect(3, said);
        assert!(provider.seen().len() <= 10, "{status}: {}", provider.seen().len());
        assert!(!ended.stderr.contains(KEY) && !folder.read("out").contains(KEY));
    }
}

#[tokio::test]
async fn throttles_and_outages_are_waited_out() {
    let provider = Provider::start(|number, call| match number {
        3..5 => failure(429, json!({})),
        10..16 => failure([500, 503][number % 2], json!({})),
        _ => answer(call),
    });
    let (folder, provider) = (Folder::with_lines(20), provider.await);
    run(&mut folder.batch(&["--url", &provider.url])).await.expect(0, "20 succeeded, 0 failed");
    folder.expect_all_answered(20);
}

#[tokio::test]
async fn a_line_that_may_have_been_billed_is_not_sent_again_in_the_same_run() {
    let provider = Provider::start(|_, call| match call.prompt() {
        "1" => failure(504, json!({})),
        _ => answer(call),
    });
    let (folder, provider) = (Folder::with_lines(3), provider.await);
    run(&mut folder.batch(&["--url", &provider.url])).await.expect(1, "1 with status 504");
    let failed = folder.records().into_iter().find(|record| record["custom_id"] == "1").unwrap();
    assert_eq!((&failed["error"]["code"], provider.seen().len()), (&json!("may_have_run"), 3));
}

#[tokio::test]
async fn a_200_is_no_answer_if_it_is_a_throttle_or_a_web_page() {
    use axum::response::{Html, IntoResponse};

    let provider = Provider::start(|number, call| match number {
        0 => axum::Json(json!({"error": {"code": 429}})).into_response(),
        1 => Html("<p>Sign in</p>").into_response(),
        _ => answer(call),
    });
    let (folder, provider) = (Folder::with_lines(1), provider.await);
    let mut command = folder.batch(&["--url", &provider.url]);
    run(&mut command).await.expect(1, "0 succeeded, 1 failed");
    assert!(folder.read("out").contains("is a web page"));
    run(&mut command).await.expect(0, "1 succeeded");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_full_disk_stops_the_spending_and_loses_no_answer() {
    let (folder, provider) = (Folder::with_lines(2_000), Provider::healthy().await);
    std::os::unix::fs::symlink("/dev/full", folder.path("out")).unwrap();
    let mut command = folder.batch(&["--url", &provider.url]);
    let ended = run(command.env("TMPDIR", folder.path(""))).await;
    ended.expect(3, "cannot write the output");
    let rescued = ended.stderr.lines().find_map(|line| line.split_once(" are in ")).unwrap().1;
    let paid_for = provider.seen().len();
    assert!(
        paid_for <= 10 && std::fs::read_to_string(rescued).unwrap().lines().count() == paid_for
    );

    let ended = run(folder.batch(&["--url", &provider.url]).env("TMPDIR", "/dev/full")).await;
    ended.expect(3, "is on standard output");
    assert_eq!(ended.stdout.lines().count(), provider.seen().len() - paid_for);
}
