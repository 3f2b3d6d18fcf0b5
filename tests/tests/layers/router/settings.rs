use tower_leeway::router::Settings;

const LEAST: &str =
    "[[channel]]\nname = \"a\"\nurl = \"http://127.0.0.1:8001\"\napi_key_env = \"A_KEY\"\n";

fn error(text: &str) -> String {
    let router = Settings::parse(text).and_then(|settings| settings.router((), &|_| None));
    router.unwrap_err().to_string()
}

#[test]
fn a_mistake_is_reported_with_its_line_and_a_suggestion() {
    for (more, expected) in [
        ("prioirty = 1", "line 5: unknown field `prioirty`, did you mean `priority`?"),
        ("api_key = 'sk-secret'", "line 5: unknown field `api_key`, did you mean `api_key_env`?"),
        ("[[modle]]", "line 5: unknown field `modle`, did you mean `model`?"),
        ("\n[[model]]\nname = 'm'\ntier = 'premum'", "line 8: did you mean `premium`?"),
        ("weight = 0", "line 5: invalid value: integer `0`, expected a nonzero"),
        ("weight = 'sk-secret'", "line 5: this cannot be text"),
        ("quotas = ['5 a minute']", "line 5: expected a quota above zero, such as 50/s"),
        ("max_spend = -1", "line 5: expected an amount"),
        ("max_spend = 1", "line 5: a spend cap needs prices"),
        ("models = []", "line 2: \"a\" serves no model"),
        ("models = ['m']\nprices.n = { input = 1, output = 1 }", "line 2: \"a\" has a price for"),
        (LEAST, "line 6: \"a\" is the name of two channels"),
        ("[[model]]\nname = 'm'\ncheaper = 'm'", "line 6: \"m\" has a cheaper model"),
        ("", "line 4: the variable A_KEY is not set"),
    ] {
        let error = error(&format!("{LEAST}{more}"));
        assert!(error.starts_with(expected) && !error.contains("secret"), "{error}");
    }
    assert!(
        error(&LEAST.replace("http://", "")).starts_with("line 3: the URL must start with http://")
    );
    assert!(error(&LEAST.replace("[[channel]]", "[channel]")).contains("double brackets"));
    assert_eq!(error(&format!("timeout = '0s'\n{LEAST}")), "line 1: expected more than zero");
    assert!(error("[[channel]]\nname = 'a'\nurl = 'https://api.x.ai'").contains("XAI_API_KEY"));
    assert!(error("").contains("add a [[channel]]"));
}

#[test]
fn a_file_is_read_as_people_save_it() {
    let text = format!(
        "\u{feff}\n{LEAST}quotas = ['1_000 Tokens / Min']\n[[model]]\nname = 'm'\ntier = 'Fast'"
    );
    let settings = Settings::parse(&text.replace('\n', "\r\n")).unwrap();
    let router = settings.router((), &|_| Some("key\n".into())).unwrap().build().unwrap();
    assert_eq!(
        router.channels()[0].quotas,
        [tower_leeway::Quota::per_minute(1_000).tokens().sliding_window()]
    );
    assert_eq!(router.models().join(" "), "auto m");
}

#[test]
fn every_sample_in_the_manual_loads() {
    let pages = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs")).unwrap();
    let pages: Vec<_> =
        pages.filter_map(|page| std::fs::read_to_string(page.unwrap().path()).ok()).collect();
    let samples: Vec<_> = pages.iter().flat_map(|page| page.split("```toml\n").skip(1)).collect();
    assert!(samples.len() >= 2);
    for sample in samples {
        let settings = Settings::parse(sample.split("```").next().unwrap()).unwrap();
        settings.tenants(&|name| Some(format!("the key in {name}"))).unwrap();
    }
}
