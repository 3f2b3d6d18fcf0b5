//! What changes in the headers on the way through.

use std::time::Duration;

use http::header::{ACCEPT_ENCODING, CONNECTION, COOKIE, Entry};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, Version};
use tower_leeway::router::Routed;
use tower_leeway::{Deadline, Priority, ResponseExt};

use crate::problem::Problem;

pub(crate) const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");
const PRIORITY: HeaderName = HeaderName::from_static("x-leeway-priority");
const DEADLINE: HeaderName = HeaderName::from_static("x-leeway-deadline");
const CHANNEL: HeaderName = HeaderName::from_static("x-leeway-channel");
const MODEL: HeaderName = HeaderName::from_static("x-leeway-model");
const ATTEMPTS: HeaderName = HeaderName::from_static("x-leeway-attempts");

fn is_hop_by_hop(name: &HeaderName) -> bool {
    let name = name.as_str();
    matches!(
        name,
        "connection"
            | "keep-alive"
            | "te"
            | "trailer"
            | "transfer-encoding"
            | "upgrade"
            | "expect"
            | "http2-settings"
            | "alt-svc"
    ) || name.starts_with("proxy-")
}

fn drop_hop_by_hop(headers: &mut HeaderMap) {
    // Nearly every answer has this one, and no other.
    if let Ok(Entry::Occupied(lists)) = headers.try_entry(CONNECTION)
        && lists.iter().all(|list| list == "keep-alive")
    {
        lists.remove();
    }
    if !headers.keys().any(is_hop_by_hop) {
        return;
    }
    let listed = headers
        .get_all(CONNECTION)
        .into_iter()
        .flat_map(|list| list.as_bytes().split(|byte| *byte == b','));
    let listed = listed.filter_map(|name| HeaderName::from_bytes(name.trim_ascii()).ok());
    let dropped: Vec<_> =
        listed.chain(headers.keys().filter(|name| is_hop_by_hop(name)).cloned()).collect();
    for name in dropped {
        headers.remove(name);
    }
}

fn take<T>(
    headers: &mut HeaderMap,
    name: HeaderName,
    parse: fn(&str) -> Option<T>,
    expected: &str,
) -> Result<Option<T>, Problem> {
    let Some(value) = headers.remove(&name) else { return Ok(None) };
    let parsed = value.to_str().ok().and_then(|text| parse(text.trim()));
    parsed.map(Some).ok_or_else(|| Problem::invalid(format!("{name} must be {expected}")))
}

pub(crate) fn duration(text: &str) -> Option<Duration> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.or_else(|| text.parse::<jiff::SignedDuration>().ok()?.try_into().ok())
}

/// Readies a caller's request for the upstream, and turns our own headers into marks.
pub(crate) fn inbound<B>(request: &mut Request<B>) -> Result<(), Problem> {
    let version = std::mem::replace(request.version_mut(), Version::HTTP_11);
    request.extensions_mut().clear();
    let headers = request.headers_mut();
    drop_hop_by_hop(headers);
    if version == Version::HTTP_2 && headers.contains_key(COOKIE) {
        let crumbs: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        headers.extend(
            HeaderValue::try_from(crumbs.join(&b"; "[..])).map(|joined| (Some(COOKIE), joined)),
        );
    }
    // An answer in a coding that we cannot read would hide its usage and its errors.
    if let Some(accepted) = headers.get_mut(ACCEPT_ENCODING)
        && let Some(list) = accepted.to_str().ok().filter(|list| list.contains("zstd"))
    {
        let rest: Vec<_> =
            list.split(',').map(str::trim).filter(|coding| !coding.starts_with("zstd")).collect();
        *accepted = rest.join(", ").parse().unwrap_or(HeaderValue::from_static("identity"));
    }
    let priority =
        take(headers, PRIORITY, |text| text.parse::<Priority>().ok(), "high, normal or low")?;
    let deadline =
        take(headers, DEADLINE, duration, "a duration such as 10s")?.map(Deadline::after);
    let marks = request.extensions_mut();
    priority.and_then(|priority| marks.insert(priority));
    deadline.and_then(|deadline| marks.insert(deadline));
    Ok(())
}

/// Readies an upstream's response for the caller.
pub(crate) fn outbound<B>(response: &mut Response<B>) {
    *response.version_mut() = Version::HTTP_11;
    let (attempts, is_error) = (response.attempts(), response.status().as_u16() >= 400);
    let routed = response.extensions_mut().remove::<Routed>();
    let headers = response.headers_mut();
    drop_hop_by_hop(headers);
    if is_error {
        // We have repeated it as far as is safe and useful.
        headers.insert(SHOULD_RETRY, HeaderValue::from_static("false"));
    }
    if attempts > 1 {
        headers.insert(ATTEMPTS, attempts.into());
    }
    let names = routed.into_iter().flat_map(|it| [(CHANNEL, Some(it.channel)), (MODEL, it.model)]);
    for (header, name) in names {
        if let Some(value) = name.and_then(|name| HeaderValue::from_str(&name).ok()) {
            headers.insert(header, value);
        }
    }
}
