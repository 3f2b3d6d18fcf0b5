//! Who may call, and who may see the gateway's own pages.

use std::net::IpAddr;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{AUTHORIZATION, HOST, ORIGIN};
use http::uri::Authority;
use http::{HeaderMap, Request, StatusCode};
use subtle::ConstantTimeEq;

use crate::gateway::Shared;
use crate::problem::Problem;
use crate::tenant::Tenant;

pub(crate) fn is_same_key(given: &[u8], known: &str) -> bool {
    given.ct_eq(known.as_bytes()).into()
}

fn with_scheme<'a>(headers: &'a HeaderMap, scheme: &[u8]) -> Option<&'a [u8]> {
    let (start, rest) = headers.get(AUTHORIZATION)?.as_bytes().split_at_checked(scheme.len())?;
    start.eq_ignore_ascii_case(scheme).then(|| rest.trim_ascii())
}

/// The keys in the headers that SDKs use.
fn keys(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let plain = ["x-api-key", "api-key", "x-goog-api-key"].into_iter();
    let plain = plain.filter_map(|name| Some(headers.get(name)?.as_bytes()));
    with_scheme(headers, b"bearer ").into_iter().chain(plain)
}

/// A page that has pointed its own name at loopback still sends that name.
fn names_loopback<B>(request: &Request<B>) -> bool {
    let in_header =
        request.headers().get(HOST).map(|host| Authority::try_from(host.as_bytes()).ok());
    let mut named = request.uri().authority().cloned().map(Some).into_iter().chain(in_header);
    named.all(|authority| {
        let host = authority.as_ref().map_or("", |authority| authority.host());
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
        host.eq_ignore_ascii_case("localhost")
            || address.is_ok_and(|it| it.to_canonical().is_loopback())
    })
}

fn is_from_a_page(headers: &HeaderMap) -> bool {
    headers.contains_key(ORIGIN) || headers.get("sec-fetch-site").is_some_and(|site| site != "none")
}

fn forbidden(message: &str) -> Problem {
    Problem::new(StatusCode::FORBIDDEN, "forbidden", message)
}

impl Shared {
    /// The tenant that is calling, if there are tenants.
    pub(crate) fn caller<B>(&self, request: &Request<B>) -> Result<Option<Arc<Tenant>>, Problem> {
        let (policy, headers) = (self.policy.load(), request.headers());
        // Another process may run our jobs, with keys of its own.
        let can_spend = policy.holds_keys || self.jobs.is_some();
        if can_spend && is_from_a_page(headers) {
            return Err(forbidden("web pages may not call through this gateway"));
        }
        if policy.tenants.is_empty() {
            let may_be_a_page = can_spend && self.is_loopback && !names_loopback(request);
            return if may_be_a_page {
                Err(forbidden("call this gateway as localhost or 127.0.0.1"))
            } else {
                Ok(None)
            };
        }
        let tenant = keys(headers).find_map(|key| policy.tenants.with_key(key).cloned());
        let unknown = || {
            Problem::new(
                StatusCode::UNAUTHORIZED,
                "invalid_api_key",
                "the key is not that of a tenant",
            )
        };
        tenant.map(Some).ok_or_else(unknown)
    }

    pub(crate) fn check_admin<B>(&self, request: &Request<B>) -> Result<(), Problem> {
        let (policy, headers) = (self.policy.load(), request.headers());
        let Some(admin_key) = &policy.admin_key else {
            let is_local = self.is_loopback && names_loopback(request);
            return if is_local {
                Ok(())
            } else {
                Err(forbidden("off loopback, these pages need an admin key"))
            };
        };
        // A browser asks its user for Basic credentials, and the key is the password.
        let basic = with_scheme(headers, b"basic ").and_then(|it| BASE64_STANDARD.decode(it).ok());
        let password = basic.as_ref().and_then(|it| it.splitn(2, |byte| *byte == b':').nth(1));
        if keys(headers).chain(password).any(|key| is_same_key(key, admin_key)) {
            return Ok(());
        }
        let problem = Problem::new(
            StatusCode::UNAUTHORIZED,
            "invalid_api_key",
            "these pages need the admin key",
        );
        Err(problem.asking_for_password())
    }
}
