//! Where calls go, and with which key.

use std::env::{self, VarError};

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use clap::ValueEnum;
use http::header::{AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Uri};
use http_body_util::Full;

use super::Arguments;
use super::input::Line;
use crate::text::say;

pub const EMBEDDED: &str = "embedded";
const ANTHROPIC_VERSION: &str = "2023-06-01";

/// Each provider's host, and its usual variable. A leading dot stands for any subdomain.
const PROVIDERS: [(&str, &str); 15] = [
    ("api.openai.com", "OPENAI_API_KEY"),
    ("api.anthropic.com", "ANTHROPIC_API_KEY"),
    (".openai.azure.com", "AZURE_OPENAI_API_KEY"),
    (".cognitiveservices.azure.com", "AZURE_OPENAI_API_KEY"),
    (".services.ai.azure.com", "AZURE_OPENAI_API_KEY"),
    ("generativelanguage.googleapis.com", "GEMINI_API_KEY"),
    ("api.groq.com", "GROQ_API_KEY"),
    ("api.mistral.ai", "MISTRAL_API_KEY"),
    ("api.cerebras.ai", "CEREBRAS_API_KEY"),
    ("api.together.xyz", "TOGETHER_API_KEY"),
    ("api.fireworks.ai", "FIREWORKS_API_KEY"),
    ("openrouter.ai", "OPENROUTER_API_KEY"),
    ("api.x.ai", "XAI_API_KEY"),
    ("api.deepseek.com", "DEEPSEEK_API_KEY"),
    ("api.cohere.com", "CO_API_KEY"),
];

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Auth {
    /// Authorization: Bearer, as for OpenAI and most others
    Bearer,
    /// Anthropic's
    XApiKey,
    /// Azure's
    ApiKey,
    /// Gemini's
    XGoogApiKey,
}

pub struct Endpoint {
    base: Uri,
    key: Option<String>,
    auth: Option<Auth>,
    headers: HeaderMap,
    /// Recorded with simulated answers, so that only the same provider resumes them.
    pub name: String,
}

impl Endpoint {
    pub fn new(arguments: &Arguments) -> anyhow::Result<Self> {
        let base = parse_base(arguments.url.as_deref().unwrap_or("http://simulated.invalid"))?;
        let key = match (&arguments.api_key_env, usual_variable(&base)) {
            (Some(name), _) => Some(read_key(name)?.with_context(|| unset(name))?),
            (None, Some(name)) => {
                let key = read_key(name)?;
                if key.is_none() {
                    say(format_args!("{name} is not set, so no key is sent"));
                }
                key
            }
            (None, None) => None,
        };
        let headers = arguments.header.iter().enumerate().map(|(index, header)| {
            parse_header(header).with_context(|| {
                format!("--header number {} is not of the form `Name: value`", index + 1)
            })
        });
        let name = base
            .authority()
            .filter(|_| !arguments.simulate)
            .map_or(EMBEDDED, |authority| authority.as_str())
            .to_owned();
        Ok(Self {
            key,
            auth: arguments.auth,
            headers: headers.collect::<Result<_, _>>()?,
            name,
            base,
        })
    }

    pub fn request(&self, line: &Line) -> Result<Request<Full<Bytes>>, http::Error> {
        let uri: Uri = join(&self.base, line.path.as_str()).parse()?;
        let mut request = Request::builder()
            .method(&line.method)
            .header(USER_AGENT, concat!("leeway/", env!("CARGO_PKG_VERSION")));
        if !line.body.is_empty() {
            request = request.header(CONTENT_TYPE, "application/json");
        }
        let auth = self.auth.unwrap_or_else(|| usual_auth(&uri));
        if auth == Auth::XApiKey || uri.path().ends_with("/messages") {
            request = request.header("anthropic-version", ANTHROPIC_VERSION);
        }
        if let Some(key) = &self.key {
            let (name, prefix) = match auth {
                Auth::Bearer => (AUTHORIZATION, "Bearer "),
                Auth::XApiKey => (HeaderName::from_static("x-api-key"), ""),
                Auth::ApiKey => (HeaderName::from_static("api-key"), ""),
                Auth::XGoogApiKey => (HeaderName::from_static("x-goog-api-key"), ""),
            };
            let mut value = HeaderValue::try_from(format!("{prefix}{key}"))?;
            value.set_sensitive(true);
            request = request.header(name, value);
        }
        let mut request = request.uri(uri).body(Full::new(line.body.clone()))?;
        request.headers_mut().extend(self.headers.clone());
        Ok(request)
    }

    /// Some servers quote the key back in their errors.
    pub fn without_key(&self, text: &str) -> String {
        // A placeholder such as `x` for a local server is no secret, and would match anywhere.
        let secret = self.key.as_deref().filter(|key| key.len() >= 8);
        secret.map_or_else(|| text.to_owned(), |key| text.replace(key, "[key]"))
    }
}

fn parse_base(text: &str) -> anyhow::Result<Uri> {
    // The URL is not quoted back, since it may hold a secret.
    let base: Uri = text.trim().parse().context("--url is not a URL")?;
    let (Some("http" | "https"), Some(authority)) = (base.scheme_str(), base.authority()) else {
        bail!("--url must start with http:// or https://");
    };
    ensure!(
        !authority.as_str().contains('@'),
        "--url must not hold a user or password; give the key with --api-key-env"
    );
    let has_bad_port = authority.port().is_none() && authority.as_str() != authority.host();
    ensure!(!authority.host().is_empty() && !has_bad_port, "--url has no valid host and port");
    Ok(base)
}

fn parse_header(text: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = text.split_once(':')?;
    Some((name.trim().parse().ok()?, value.trim().parse().ok()?))
}

/// People paste the key itself here by mistake, so only what looks like a name is quoted.
fn unset(name: &str) -> String {
    let is_name = name.len() <= 40
        && name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
    if is_name {
        format!("--api-key-env names {name}, which is not set or is empty")
    } else {
        "--api-key-env takes the name of a variable that is set, not the key itself".to_owned()
    }
}

fn read_key(name: &str) -> anyhow::Result<Option<String>> {
    let unusable = || anyhow!("the key in {name} has characters that a header cannot carry");
    match env::var(name).as_deref().map(str::trim) {
        Err(VarError::NotPresent) | Ok("") => Ok(None),
        Ok(key) if key.is_ascii() && HeaderValue::from_str(key).is_ok() => Ok(Some(key.to_owned())),
        _ => Err(unusable()),
    }
}

/// Only over HTTPS, so that a slip in the URL cannot send the key in the clear.
fn usual_variable(uri: &Uri) -> Option<&'static str> {
    let host = uri.host().filter(|_| uri.scheme_str() == Some("https"))?.to_ascii_lowercase();
    let matches =
        |known: &str| if known.starts_with('.') { host.ends_with(known) } else { host == known };
    PROVIDERS.iter().find(|(known, _)| matches(known)).map(|&(_, variable)| variable)
}

fn is_azure(uri: &Uri) -> bool {
    usual_variable(uri) == Some("AZURE_OPENAI_API_KEY")
}

fn usual_auth(uri: &Uri) -> Auth {
    let (path, variable) = (uri.path(), usual_variable(uri));
    let has_azure_query = uri.query().is_some_and(|query| query.contains("api-version="));
    if variable == Some("ANTHROPIC_API_KEY")
        || (path.ends_with("/messages") && (variable.is_none() || is_azure(uri)))
    {
        Auth::XApiKey
    } else if is_azure(uri) || has_azure_query || path.contains("/openai/deployments/") {
        Auth::ApiKey
    } else if path.split_once("/models/").is_some_and(|(_, model)| model.contains(':')) {
        Auth::XGoogApiKey
    } else {
        Auth::Bearer
    }
}

/// A line's `url` under the base. The version is taken from the base if it has one.
fn join(base: &Uri, url: &str) -> String {
    let (path, query) =
        url.split_once('?').map_or((url, None), |(path, query)| (path, Some(query)));
    let is_version = |part: &str| {
        part.strip_prefix('v')
            .is_some_and(|rest| rest.starts_with(|first: char| first.is_ascii_digit()))
    };
    let mut prefix = base.path().trim_end_matches('/');
    let version = path.split('/').nth(1).filter(|part| is_version(part));
    let mut path = path;
    if path.strip_prefix(prefix).is_some_and(|rest| rest.starts_with('/')) {
        prefix =
            if version.is_some() && prefix.is_empty() && is_azure(base) { "/openai" } else { "" };
    } else if let Some(version) =
        version.filter(|_| prefix.split('/').any(|part| is_version(part) || part == "deployments"))
    {
        path = &path[1 + version.len()..];
    }
    let queries: Vec<_> = base.query().into_iter().chain(query).collect();
    let separator = if queries.is_empty() { "" } else { "?" };
    let (scheme, authority) =
        (base.scheme_str().unwrap_or_default(), base.authority().map_or("", |it| it.as_str()));
    format!("{scheme}://{authority}{prefix}{path}{separator}{}", queries.join("&"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_base_works_with_or_without_its_version() {
        for (base, url, expected) in [
            ("http://h", "/v1/chat", "http://h/v1/chat"),
            ("http://h/v1/", "/v1/chat", "http://h/v1/chat"),
            ("http://h/v1", "/chat?a=1", "http://h/v1/chat?a=1"),
            ("http://h/openai", "/v1/chat", "http://h/openai/v1/chat"),
            ("http://h/api/v1", "/v1/chat", "http://h/api/v1/chat"),
            ("http://h/v1beta/openai", "/v1/chat", "http://h/v1beta/openai/chat"),
            (
                "http://h/openai/deployments/d?api-version=1",
                "/v1/chat",
                "http://h/openai/deployments/d/chat?api-version=1",
            ),
            ("https://r.openai.azure.com", "/v1/chat", "https://r.openai.azure.com/openai/v1/chat"),
            ("http://h", "//other.example/x", "http://h//other.example/x"),
        ] {
            assert_eq!(join(&base.parse().unwrap(), url), expected);
        }
    }

    #[test]
    fn a_usual_variable_goes_only_to_its_own_host_over_https() {
        let variable = |url: &str| usual_variable(&url.parse().unwrap());
        assert_eq!(variable("https://API.openai.com/v1"), Some("OPENAI_API_KEY"));
        assert_eq!(variable("https://mine.openai.azure.com"), Some("AZURE_OPENAI_API_KEY"));
        for url in [
            "http://api.openai.com",
            "https://api.openai.com.example",
            "https://notopenrouter.ai",
            "https://h/api.openai.com",
        ] {
            assert_eq!(variable(url), None, "{url}");
        }
    }

    #[test]
    fn the_keys_header_follows_the_host_and_the_path() {
        for (url, expected) in [
            ("https://api.anthropic.com/v1/messages", Auth::XApiKey),
            ("https://openrouter.ai/api/v1/messages", Auth::Bearer),
            ("https://r.openai.azure.com/openai/v1/responses", Auth::ApiKey),
            ("http://h/v1beta/models/m:generateContent", Auth::XGoogApiKey),
            (
                "https://generativelanguage.googleapis.com/v1beta/openai/chat/completions",
                Auth::Bearer,
            ),
        ] {
            assert_eq!(usual_auth(&url.parse().unwrap()), expected, "{url}");
        }
    }
}
