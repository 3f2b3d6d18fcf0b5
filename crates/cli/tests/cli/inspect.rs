use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::rig::{Ended, leeway};

async fn inspect(response: &str, arguments: &[&str]) -> Ended {
    let mut child = leeway().arg("inspect").args(arguments).stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(response.as_bytes()).await.unwrap();
    Ended::of(child).await
}

const THROTTLE: &str = "HTTP/2 429 \nX-RateLimit-Limit-Tokens: 100\nx-ratelimit-reset-tokens: 1.5s\n\
                        not a header\nretry-after: 2\n\n{}";

#[tokio::test]
async fn a_response_is_read_however_curl_printed_it() {
    let budget = json!({"name": "tokens", "limit": 100, "remaining": null, "reset_s": 1.5});
    let expected = json!({"budgets": [budget], "retry_after_s": 2, "retryable": true});
    for response in [
        THROTTLE.to_owned(),
        THROTTLE.replace('\n', "\r\n").replace("HTTP/2 429 ", "HTTP/1.1 429 Too Many Requests"),
        format!(
            "\u{feff}HTTP/1.1 200 Connection established\r\n\r\nHTTP/1.1 100 Continue\n\n{THROTTLE}"
        ),
        THROTTLE.replace('\n', "\r"),
        THROTTLE.replace("\n\n{}", ""),
    ] {
        assert_eq!(
            inspect(&response, &["--json"]).await.stdout.parse::<Value>().unwrap(),
            expected
        );
    }
}

#[tokio::test]
async fn it_explains_a_response_or_why_it_is_not_one() {
    let said = inspect(THROTTLE, &[]).await.stdout;
    assert!(said.contains("throttled") && said.contains("budget tokens: ? left of 100"), "{said}");
    inspect("{\"only\":\"a body\"}", &[]).await.expect(2, "line 1 is not a status line");
    inspect("", &[]).await.expect(2, "empty");
}

/// The file is a list of `{id, status, headers, body, expect}`.
#[tokio::test]
#[ignore = "needs a file of recorded responses, named by LEEWAY_HEADER_CASES"]
async fn recorded_responses_come_out_right() {
    fn comparable(value: &Value) -> Value {
        match value {
            Value::Number(number) => json!((number.as_f64().unwrap() * 1e3).round()),
            Value::Object(fields) => {
                fields.iter().map(|(name, it)| (name, comparable(it))).collect()
            }
            Value::Array(items) => {
                let mut items: Vec<_> = items.iter().map(comparable).collect();
                items.sort_by_key(Value::to_string);
                items.into()
            }
            other => other.clone(),
        }
    }

    let path = std::env::var("LEEWAY_HEADER_CASES").expect("LEEWAY_HEADER_CASES is not set");
    let cases: Vec<Value> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let mut wrong = Vec::new();
    for case in &cases {
        let mut response = format!("HTTP/2 {}\r\n", case["status"]);
        for [name, value] in
            serde_json::from_value::<Vec<[String; 2]>>(case["headers"].clone()).unwrap()
        {
            response += &format!("{name}: {value}\r\n");
        }
        response += &format!("\r\n{}", case["body"].as_str().unwrap_or_default());
        let read: Value = inspect(&response, &["--json"]).await.stdout.parse().unwrap();
        if comparable(&read) != comparable(&case["expect"]) {
            wrong.push(format!("{}: {read} is not {}", case["id"], case["expect"]));
        }
    }
    assert!(!cases.is_empty() && wrong.is_empty(), "{}", wrong.join("\n"));
}
