//! Who may spend the gateway's keys, and where calls may go.

use super::{Gateway, KEYS, channel, serve, status, tenant};
use crate::rig::{Folder, Provider, leeway, run};

#[tokio::test]
async fn with_keys_and_no_tenants_it_starts_only_on_loopback() {
    let upstream = ["--upstream", "http://127.0.0.1:1", "--api-key-env", "PROVIDER_KEY"];
    let mut command = serve(&[&upstream[..], &["--listen", "0.0.0.0:0"]].concat());
    run(&mut command).await.expect(2, "could spend the provider keys");
}

#[tokio::test]
async fn a_web_page_cannot_spend_its_key() {
    let provider = Provider::healthy().await;
    let gateway =
        Gateway::start(&["--upstream", &provider.url, "--api-key-env", "PROVIDER_KEY"]).await;
    for (name, value) in [
        ("origin", "https://page.example"),
        ("origin", "null"),
        ("sec-fetch-site", "cross-site"),
        ("host", "rebound.example"),
        ("host", "localhost.rebound.example:8080"),
    ] {
        assert_eq!(status(gateway.chat("a").header(name, value)).await, 403, "{value}");
    }
    assert_eq!(status(gateway.get("/_leeway/").header("host", "rebound.example")).await, 403);
    assert!(provider.seen().is_empty());
    assert_eq!(status(gateway.chat("a").header("host", "LocalHost:1")).await, 200);
}

#[tokio::test]
async fn nothing_in_a_request_chooses_the_host_or_leaves_the_base_path() {
    let (provider, other) = (Provider::healthy().await, Provider::healthy().await);
    let gateway = Gateway::start(&["--upstream", &format!("{}/base", provider.url)]).await;
    let host = other.url.strip_prefix("http://").unwrap();
    for (start, status) in [
        (format!("GET http://{host}/x"), "200"),
        (format!("GET //{host}/x"), "200"),
        (format!("GET /@{host}/x"), "200"),
        (format!("CONNECT {host}"), "400"),
        ("GET /x/../../y".to_owned(), "400"),
        ("GET /x/..%2F..%2fy".to_owned(), "400"),
        ("GET /..;/y".to_owned(), "400"),
        ("GET /%2E%2e/y".to_owned(), "400"),
    ] {
        let head = format!("{start} HTTP/1.1\r\nhost: {host}\r\nx-forwarded-host: {host}");
        assert_eq!(&gateway.raw(&head).await[9..12], status, "{start}");
    }
    assert!(other.seen().is_empty());
    assert!(provider.seen().iter().all(|it| it.parts.uri.path().starts_with("/base/")));
}

#[tokio::test]
async fn tenants_call_and_the_admin_looks_and_neither_does_the_others_part() {
    let provider = Provider::healthy().await;
    let settings =
        ["admin_key_env = 'ADMIN_KEY'\n", &channel("a", &provider.url), &tenant("ann", "")];
    let gateway = Gateway::with_settings(&settings, &[]).await;
    for (key, call, page) in
        [("key-of-ann", 200, 401), ("key-of-the-admin", 401, 200), ("", 401, 401)]
    {
        assert_eq!(status(gateway.chat("a").bearer_auth(key)).await, call);
        assert_eq!(status(gateway.get("/_leeway/metrics").bearer_auth(key)).await, page);
        assert_eq!(status(gateway.get("/_leeway/").basic_auth("", Some(key))).await, page);
    }
}

#[tokio::test]
async fn check_says_whether_a_file_can_be_served() {
    let check = async |settings: &[&str], listen| {
        let (folder, mut command) = (Folder::with_input(settings.concat()), leeway());
        run(command.envs(KEYS).arg("check").arg(folder.path("in")).args(["--listen", listen])).await
    };
    let channel = &*channel("a", "http://127.0.0.1:1");
    let valid = check(&[channel, &tenant("ann", "")], "0.0.0.0:1").await;
    assert!(valid.stdout.ends_with("is valid; channels: 1, tenants: 1\n"), "{}", valid.stderr);
    check(&[channel], "0.0.0.0:1").await.expect(2, "could spend the provider keys");
    let in_header = "[[channel]]\nname = 'a'\nurl = 'http://127.0.0.1:1'\nheaders.x-pass = 'word'";
    check(&[in_header], "0.0.0.0:1").await.expect(2, "could spend the provider keys");
    check(&[channel, &tenant("eve", "")], "1").await.expect(2, "line 7: the variable EVE_KEY");
    check(&[channel, &tenant("ann", "teir = 1")], "1").await.expect(2, "did you mean `tier`?");
}
