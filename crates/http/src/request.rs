use http::header::{AUTHORIZATION, COOKIE, HOST};
use http::{HeaderMap, HeaderValue, Request};
use tower_leeway_core::{Call, Deadline, Key, KeyBy, Permit, ReadRequest, Repeat};

use crate::{Http, Model, Settlement, Tenant};

const IDEMPOTENCY_KEY: &str = "idempotency-key";

/// Headers that say whose quota a call is counted against, besides `Authorization`.
const ACCOUNT_HEADERS: [&str; 7] = [
    "x-api-key",
    "api-key",
    "x-goog-api-key",
    "private-token",
    "x-shopify-access-token",
    "openai-organization",
    "openai-project",
];

/// Removes every header that says whose account a call is for.
pub fn strip_credentials(headers: &mut HeaderMap) {
    for name in ACCOUNT_HEADERS.into_iter().chain([AUTHORIZATION.as_str(), COOKIE.as_str()]) {
        headers.remove(name);
    }
}

impl<B> ReadRequest<Request<B>> for Http {
    type Note = Option<Settlement>;

    #[inline]
    fn describe(&self, request: &Request<B>, by: KeyBy) -> (Call, Self::Note) {
        let mut key = Key::NONE;
        if by.contains(KeyBy::HOST) {
            key = host(request);
        }
        if by.contains(KeyBy::CREDENTIAL) {
            key = key.and(credential(request));
        }
        let marks = request.extensions();
        if marks.is_empty() {
            return (Call::default().key(key), None);
        }

        let tenant = marks.get::<Tenant>().map_or(Key::NONE, |tenant| tenant.key());
        if by.contains(KeyBy::TENANT) {
            key = key.and(tenant);
        }
        if let Some(Model(name)) = by.contains(KeyBy::MODEL).then(|| marks.get()).flatten() {
            key = key.and(Key::of(&**name));
        }
        let call = Call::default()
            .key(key.and(marks.get().copied().unwrap_or_default()))
            .tenant(tenant)
            .cost(marks.get().copied().unwrap_or_default())
            .priority(marks.get().copied().unwrap_or_default())
            .deadline(marks.get::<Deadline>().copied());
        (call, marks.get().cloned())
    }

    #[inline]
    fn divert(settlement: &Option<Settlement>, permit: Permit) -> Option<Permit> {
        let Some(settlement) = settlement else { return Some(permit) };
        settlement.keep(permit);
        None
    }

    #[inline]
    fn deadline(&self, request: &Request<B>) -> Option<Deadline> {
        request.extensions().get().copied()
    }

    fn repeat(&self, request: &Request<B>) -> Repeat {
        match request.extensions().get() {
            Some(&marked @ (Repeat::Never | Repeat::Unsafe)) => marked,
            _ if request.method().is_idempotent() => Repeat::Safe,
            _ if request.headers().contains_key(IDEMPOTENCY_KEY) => Repeat::Safe,
            marked => marked.copied().unwrap_or_default(),
        }
    }

    fn add_idempotency_key(&self, request: &mut Request<B>, generate: fn() -> String) {
        if !request.method().is_idempotent()
            && !request.headers().contains_key(IDEMPOTENCY_KEY)
            && let Ok(key) = HeaderValue::try_from(generate())
        {
            // A map too full for it leaves the call unsafe to repeat, as it was.
            let _ = request.headers_mut().try_insert(IDEMPOTENCY_KEY, key);
        }
    }
}

fn host<B>(request: &Request<B>) -> Key {
    let in_uri = request.uri().authority().map(|authority| authority.as_str().as_bytes());
    in_uri
        .or_else(|| request.headers().get(HOST).map(HeaderValue::as_bytes))
        .map_or(Key::NONE, Key::of)
}

fn credential<B>(request: &Request<B>) -> Key {
    let headers = request.headers();
    let authorization = headers.get(AUTHORIZATION).map(|value| match value.as_bytes() {
        // An AWS signature is new on every request; the access key before it is not.
        signed if signed.starts_with(b"AWS4-") => {
            signed.split(|byte| *byte == b'/').next().unwrap_or(signed)
        }
        plain => plain,
    });
    let mut others = [None; ACCOUNT_HEADERS.len()];
    for (name, value) in headers {
        if let Some(index) = ACCOUNT_HEADERS.iter().position(|header| *header == name.as_str()) {
            others[index] = Some(value.as_bytes());
        }
    }
    let in_query = request
        .uri()
        .query()
        .and_then(|query| query.split('&').find_map(|pair| pair.strip_prefix("key=")));
    let parts = authorization
        .into_iter()
        .chain(others.into_iter().flatten())
        .chain(in_query.map(str::as_bytes));
    parts.fold(Key::NONE, |key, part| key.and(Key::of(part)))
}
