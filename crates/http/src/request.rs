use http::header::{COOKIE, HOST};
use http::{Extensions, HeaderMap, HeaderName, HeaderValue, Request, Uri};
use tower_leeway_core::{Call, Deadline, Key, KeyBy, Permit, ReadRequest, Repeat};

use crate::{Http, Model, Settlement, Tenant};

const IDEMPOTENCY_KEY: &str = "idempotency-key";

/// Headers that say whose quota a call is counted against.
const ACCOUNT_HEADERS: [&str; 8] = [
    "authorization",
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
    let is_credential =
        |name: &&HeaderName| *name == COOKIE || ACCOUNT_HEADERS.contains(&name.as_str());
    while let Some(name) = headers.keys().find(is_credential).cloned() {
        headers.remove(name);
    }
}

impl<B> ReadRequest<Request<B>> for Http {
    type Note = Option<Settlement>;

    #[inline]
    fn describe(&self, request: &Request<B>, by: KeyBy) -> (Call, Self::Note) {
        let (uri, headers, marks) = (request.uri(), request.headers(), request.extensions());
        let key = if by == KeyBy::NOTHING { Key::NONE } else { account(uri, headers, by) };
        if marks.is_empty() { (Call::default().key(key), None) } else { marked(marks, key, by) }
    }

    #[inline]
    fn divert(settlement: &Option<Settlement>, permit: &mut Permit) {
        if let Some(settlement) = settlement {
            settlement.keep(std::mem::take(permit));
        }
    }

    #[inline]
    fn deadline(&self, request: &Request<B>) -> Option<Deadline> {
        Some(request.extensions()).filter(|marks| !marks.is_empty())?.get().copied()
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

fn marked(marks: &Extensions, mut key: Key, by: KeyBy) -> (Call, Option<Settlement>) {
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

/// The host and the credential, as far as `by` has them.
fn account(uri: &Uri, headers: &HeaderMap, by: KeyBy) -> Key {
    let in_uri = uri.authority().map(|authority| authority.as_str().as_bytes());
    let host = || in_uri.or_else(|| headers.get(HOST).map(HeaderValue::as_bytes));
    let host = by.contains(KeyBy::HOST).then(host).flatten().map_or(Key::NONE, Key::of);
    if by.contains(KeyBy::CREDENTIAL) { host.and(credential(uri, headers)) } else { host }
}

fn credential(uri: &Uri, headers: &HeaderMap) -> Key {
    let mut parts = [Key::NONE; ACCOUNT_HEADERS.len()];
    for (name, value) in headers {
        if let Some(index) = ACCOUNT_HEADERS.iter().position(|header| *header == name.as_str()) {
            parts[index] = Key::of(match value.as_bytes() {
                // An AWS signature is new on every request; the access key before it is not.
                signed if signed.starts_with(b"AWS4-") => {
                    signed.split(|byte| *byte == b'/').next().unwrap_or(signed)
                }
                plain => plain,
            });
        }
    }
    let in_query =
        uri.query().and_then(|query| query.split('&').find_map(|pair| pair.strip_prefix("key=")));
    // Google takes its key there. To another API, `key` may be any name, and new on each call.
    let in_query =
        in_query.filter(|key| key.starts_with("AIza") || uri.path().contains("/models/"));
    parts.into_iter().fold(in_query.map_or(Key::NONE, Key::of), Key::and)
}
