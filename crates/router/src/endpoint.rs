//! Where calls go, and with which key.

use std::fmt;
use std::str::FromStr;

use http::header::{AUTHORIZATION, HOST};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Uri};
use tower_leeway_core::{ParseChoiceError, parse_choice};
use tower_leeway_http::strip_credentials;

const ANTHROPIC: &str = "ANTHROPIC_API_KEY";
const AZURE: &str = "AZURE_OPENAI_API_KEY";
const GEMINI: &str = "GEMINI_API_KEY";
const GEMINI_ACTIONS: [&str; 4] =
    ["enerateContent", ":countTokens", ":embedContent", ":batchEmbedContents"];
const ANTHROPIC_VERSION: &str = "2023-06-01";

/// Each provider's host, and its usual variable. A leading dot stands for any subdomain.
const PROVIDERS: [(&str, &str); 15] = [
    ("api.openai.com", "OPENAI_API_KEY"),
    ("api.anthropic.com", ANTHROPIC),
    (".openai.azure.com", AZURE),
    (".cognitiveservices.azure.com", AZURE),
    (".services.ai.azure.com", AZURE),
    ("generativelanguage.googleapis.com", GEMINI),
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

/// The header that carries a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Auth {
    /// `Authorization: Bearer`, as for OpenAI and most others.
    Bearer,
    /// Anthropic's `x-api-key`.
    XApiKey,
    /// Azure's `api-key`.
    ApiKey,
    /// Gemini's `x-goog-api-key`.
    XGoogApiKey,
}

impl FromStr for Auth {
    type Err = ParseChoiceError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let choices = [
            ("bearer", Self::Bearer),
            ("x-api-key", Self::XApiKey),
            ("api-key", Self::ApiKey),
            ("x-goog-api-key", Self::XGoogApiKey),
        ];
        parse_choice(text, &choices)
    }
}

/// A provider's address, and the key to call it with.
#[derive(Clone)]
pub struct Endpoint {
    base: Uri,
    /// The variable that usually holds the key for this host.
    variable: Option<&'static str>,
    credential: Credential,
    auth: Option<Auth>,
    headers: HeaderMap,
}

#[derive(Clone)]
enum Credential {
    None,
    Callers,
    Ours { plain: HeaderValue, bearer: HeaderValue },
}

impl Endpoint {
    /// An address, with or without `/v1`. It may have a path and a query. No key is sent to it yet.
    pub fn new(url: &str) -> Result<Self, EndpointError> {
        // The URL is not quoted back, since it may hold a secret.
        let fault = |fault: &str| Err(EndpointError(format!("the URL {fault}")));
        let base = url.trim().parse::<Uri>().unwrap_or_default();
        let (Some("http" | "https"), Some(authority)) = (base.scheme_str(), base.authority())
        else {
            return fault("must start with http:// or https://, and hold no spaces");
        };
        if authority.as_str().contains('@') {
            return fault("must not hold a user or password; give the key by its variable");
        }
        if authority.host().is_empty()
            || (authority.port().is_none() && authority != authority.host())
        {
            return fault("has no valid host and port");
        }
        let (variable, credential) = (usual_variable(&base), Credential::None);
        Ok(Self { base, variable, credential, auth: None, headers: HeaderMap::new() })
    }

    /// Calls with this key.
    pub fn key(self, key: &str) -> Result<Self, EndpointError> {
        let value = |prefix: &str| {
            let value = HeaderValue::try_from(format!("{prefix}{}", key.trim())).ok();
            let mut value = value.filter(|_| key.is_ascii()).ok_or_else(|| {
                EndpointError("the key has characters that a header cannot carry".to_owned())
            })?;
            value.set_sensitive(true);
            Ok(value)
        };
        Ok(Self {
            credential: Credential::Ours { plain: value("")?, bearer: value("Bearer ")? },
            ..self
        })
    }

    /// Calls with the key in the variable `name`, which `env` reads. With no name, a provider's
    /// usual variable is used if this is its host, over HTTPS, and the variable is set.
    pub fn key_from_env(
        self,
        name: Option<&str>,
        env: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self, EndpointError> {
        match (name.or(self.variable).and_then(env).filter(|key| !key.trim().is_empty()), name) {
            (Some(key), _) => self.key(&key),
            (None, Some(name)) => Err(EndpointError::unset(name)),
            (None, None) => Ok(self),
        }
    }

    /// Passes on each caller's own credential, which is otherwise removed.
    #[must_use]
    pub fn callers_key(self) -> Self {
        Self { credential: Credential::Callers, ..self }
    }

    /// Sends the key in this header, in place of the one that the host and path suggest.
    #[must_use]
    pub fn auth(self, auth: Auth) -> Self {
        Self { auth: Some(auth), ..self }
    }

    /// Adds a header to every call.
    pub fn header(mut self, name: &str, value: &str) -> Result<Self, EndpointError> {
        let header = name.trim().parse::<HeaderName>().ok().zip(value.trim().parse().ok());
        let added = header.and_then(|(name, value)| self.headers.try_append(name, value).ok());
        added
            .map(|_| self)
            .ok_or_else(|| EndpointError("this is not a header's name and value".to_owned()))
    }

    /// Its address.
    pub fn url(&self) -> &Uri {
        &self.base
    }

    /// Whether it has a key of its own.
    pub fn has_key(&self) -> bool {
        matches!(self.credential, Credential::Ours { .. })
    }

    /// A header or a query from the settings may be a key too.
    pub(crate) fn may_hold_a_key(&self) -> bool {
        self.has_key() || !self.headers.is_empty() || self.base.query().is_some()
    }

    /// The variable that its provider's key is usually in, if it has no key.
    pub(crate) fn missing_variable(&self) -> Option<&'static str> {
        self.variable.filter(|_| !self.may_hold_a_key())
    }

    fn secrets(&self) -> impl Iterator<Item = &str> {
        let ours = match &self.credential {
            Credential::Ours { plain, .. } => plain.to_str().ok(),
            _ => None,
        };
        let in_headers = self.headers.iter().filter_map(|(name, value)| {
            Some((name.as_str(), value.to_str().ok()?.rsplit(' ').next()?))
        });
        let in_query = self.base.query().into_iter().flat_map(|query| query.split('&'));
        let named = in_headers.chain(in_query.filter_map(|pair| pair.split_once('=')));
        let named = named.filter(|(name, _)| {
            ["auth", "key", "secret", "token"].iter().any(|it| name.contains(it))
        });
        // A placeholder such as `x` for a local server is no secret, and would match anywhere.
        ours.into_iter().chain(named.map(|(_, value)| value)).filter(|secret| secret.len() >= 8)
    }

    pub(crate) fn uses_callers_key(&self) -> bool {
        matches!(self.credential, Credential::Callers)
    }

    /// Addresses a request to it, by the request's path and query, and gives it the key.
    pub fn aim<B>(&self, request: &mut Request<B>) -> Result<(), http::Error> {
        let is_callers = self.uses_callers_key();
        let query = request.uri().query().into_iter().flat_map(|query| query.split('&'));
        let query = query.filter(|pair| is_callers || !pair.starts_with("key="));
        let uri = Uri::try_from(self.join(request.uri().path(), query))?;
        let headers = request.headers_mut();
        headers.remove(HOST);
        if !is_callers {
            strip_credentials(headers);
            if uri.path().ends_with("/messages") || self.variable == Some(ANTHROPIC) {
                let version = headers.try_entry("anthropic-version")?;
                version.or_try_insert(HeaderValue::from_static(ANTHROPIC_VERSION))?;
            }
        }
        if let Credential::Ours { plain, bearer } = &self.credential {
            let (name, value) = match self.auth.unwrap_or_else(|| self.usual_auth(&uri)) {
                Auth::Bearer => (AUTHORIZATION, bearer),
                Auth::XApiKey => (HeaderName::from_static("x-api-key"), plain),
                Auth::ApiKey => (HeaderName::from_static("api-key"), plain),
                Auth::XGoogApiKey => (HeaderName::from_static("x-goog-api-key"), plain),
            };
            headers.try_insert(name, value.clone())?;
        }
        if !self.headers.is_empty() {
            headers.extend(self.headers.clone());
        }
        *request.uri_mut() = uri;
        Ok(())
    }

    /// A text with its key blotted out.
    pub fn without_key(&self, text: &str) -> String {
        self.secrets().fold(text.to_owned(), |text, secret| text.replace(secret, "[key]"))
    }

    fn usual_auth(&self, uri: &Uri) -> Auth {
        let (path, is_azure) = (uri.path(), self.variable == Some(AZURE));
        let has_azure_query = uri.query().is_some_and(|query| query.contains("api-version="));
        let is_anthropics = self.variable.is_none() || is_azure;
        if self.variable == Some(ANTHROPIC)
            || (is_anthropics && path.trim_end_matches("/count_tokens").ends_with("/messages"))
        {
            Auth::XApiKey
        } else if is_azure || has_azure_query || path.contains("/openai/deployments/") {
            Auth::ApiKey
        } else if (self.variable == Some(GEMINI) && !path.contains("/openai/"))
            || GEMINI_ACTIONS.iter().any(|action| path.ends_with(action))
        {
            Auth::XGoogApiKey
        } else {
            Auth::Bearer
        }
    }

    /// A path under the base. The version is taken from the base if it has one.
    fn join<'a>(&'a self, mut path: &str, query: impl Iterator<Item = &'a str>) -> String {
        let is_version = |part: &str| {
            part.strip_prefix('v')
                .is_some_and(|rest| rest.starts_with(|first: char| first.is_ascii_digit()))
        };
        let base = &self.base;
        let mut prefix = base.path().trim_end_matches('/');
        let version = path.split('/').nth(1).filter(|part| is_version(part));
        if path.strip_prefix(prefix).is_some_and(|rest| rest.starts_with('/')) {
            let is_azures_root =
                version.is_some() && prefix.is_empty() && self.variable == Some(AZURE);
            prefix = if is_azures_root { "/openai" } else { "" };
        } else if let Some(version) = version
            .filter(|_| prefix.split('/').any(|part| is_version(part) || part == "deployments"))
        {
            path = &path[1 + version.len()..];
        }
        // `*` is a request target too, and must not run on from the host.
        let slash = if path.is_empty() || path.starts_with('/') { "" } else { "/" };
        let (scheme, authority) =
            (base.scheme_str().unwrap_or_default(), base.authority().map_or("", |it| it.as_str()));
        let mut url = [scheme, "://", authority, prefix, slash, path].concat();
        for (index, pair) in base.query().into_iter().chain(query).enumerate() {
            url.extend([if index == 0 { "?" } else { "&" }, pair]);
        }
        url
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("host", &self.base.host()).finish_non_exhaustive()
    }
}

/// A URL, key or header that cannot be used. It quotes none of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EndpointError(String);

impl EndpointError {
    /// People paste the key itself by mistake, so only what looks like a name is quoted.
    pub(crate) fn unset(name: &str) -> Self {
        let is_name = name.len() <= 40
            && name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
        Self(match is_name {
            true => format!("the variable {name} is not set, or is empty"),
            false => "expected the name of a variable that is set, not the key itself".to_owned(),
        })
    }
}

impl fmt::Display for EndpointError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for EndpointError {}

/// Only over HTTPS, so that a slip in the URL cannot send the key in the clear.
fn usual_variable(uri: &Uri) -> Option<&'static str> {
    let host = uri.host().filter(|_| uri.scheme_str() == Some("https"))?.to_ascii_lowercase();
    let matches =
        |known: &str| if known.starts_with('.') { host.ends_with(known) } else { host == known };
    PROVIDERS.iter().find(|(known, _)| matches(known)).map(|&(_, variable)| variable)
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
            ("http://h", "http://other.example/x?key=theirs&a=1", "http://h/x?a=1"),
            ("http://h", "*", "http://h/*"),
            ("http://h", "//other.example/x", "http://h//other.example/x"),
        ] {
            let mut request = Request::get(url).body(()).unwrap();
            Endpoint::new(base).unwrap().aim(&mut request).unwrap();
            assert_eq!(request.uri(), expected);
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
            ("http://h/v1/models/ft:gpt-4o:org::id", Auth::Bearer),
            ("https://generativelanguage.googleapis.com/v1beta/models", Auth::XGoogApiKey),
            ("http://h/v1beta/models/m:generateContent", Auth::XGoogApiKey),
            (
                "https://generativelanguage.googleapis.com/v1beta/openai/chat/completions",
                Auth::Bearer,
            ),
        ] {
            assert_eq!(
                Endpoint::new(url).unwrap().usual_auth(&url.parse().unwrap()),
                expected,
                "{url}"
            );
        }
    }
}
