//! The settings file, which the batch runner and the gateway share.

mod error;
mod schema;

use std::sync::Arc;

use toml::Spanned;
use tower_leeway_core::Priority;
use tower_leeway_rate_limit::Quota;

pub use self::error::SettingsError;
use self::schema::{ChannelTable, File, ModelTable};
use crate::{Caps, Channel, Endpoint, EndpointError, ModelSpec, Router, RouterBuilder, Tier};

/// Shorter keys can be guessed.
const SHORTEST_TENANT_KEY: usize = 8;

/// Reads an environment variable, as `std::env::var` does.
type Env<'a> = &'a dyn Fn(&str) -> Option<String>;

/// A TOML file of channels, models and tenants. The manual's page on channels has its keys.
#[derive(Debug)]
pub struct Settings {
    file: File,
    text: String,
}

/// Someone who calls a gateway.
#[derive(Clone)]
#[non_exhaustive]
pub struct TenantSettings {
    /// Its name in logs.
    pub name: Arc<str>,
    /// The key that it calls with.
    pub key: String,
    /// Its own quotas.
    pub quotas: Vec<Quota>,
    /// The highest priority that it may ask for.
    pub max_priority: Priority,
    /// The least that `auto` chooses for it.
    pub tier: Option<Tier>,
    /// What it may spend.
    pub caps: Caps,
}

impl std::fmt::Debug for TenantSettings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TenantSettings").field("name", &self.name).finish_non_exhaustive()
    }
}

impl Settings {
    /// Reads the file's text. Variables are read later, and only where they are needed.
    pub fn parse(text: &str) -> Result<Self, SettingsError> {
        let text = text.trim_start_matches('\u{feff}');
        let file = toml::from_str(text).map_err(|error| SettingsError::of_toml(text, &error))?;
        let settings = Self { file, text: text.to_owned() };
        settings.router((), &|_| Some("unused".to_owned()))?.build().map_err(|error| {
            let (channels, models) = (&settings.file.channel, &settings.file.model);
            let names = channels.iter().map(|it| (it.name.span(), &it.name.get_ref().0));
            let mut names =
                names.chain(models.iter().map(|it| (it.name.span(), it.name.get_ref())));
            match names.rfind(|(_, name)| Some(name.as_str()) == error.name.as_deref()) {
                Some((span, _)) => SettingsError::at(text, span.start, &error),
                None => SettingsError::at(
                    text,
                    0,
                    format_args!("{error}; add a [[channel]] with a name and a url"),
                ),
            }
        })?;
        settings.check_caps().map(|()| settings)
    }

    /// Under a cap, a call with no price is refused.
    fn check_caps(&self) -> Result<(), SettingsError> {
        let File { channel, model, tenant, max_spend, max_daily_spend, .. } = &self.file;
        let has_prices = model.iter().any(|it| it.price.is_some())
            || channel.iter().any(|it| !it.prices.is_empty());
        let of_channels = channel.iter().flat_map(|it| [&it.max_spend, &it.max_daily_spend]);
        let of_tenants = tenant.iter().flat_map(|it| [&it.max_spend, &it.max_daily_spend]);
        match of_channels.chain(of_tenants).chain([max_spend, max_daily_spend]).flatten().next() {
            Some(cap) if !has_prices => {
                Err(self.fault(cap, "a spend cap needs prices; give each [[model]] its `price`"))
            }
            _ => Ok(()),
        }
    }

    fn fault<T>(&self, value: &Spanned<T>, fault: impl std::fmt::Display) -> SettingsError {
        SettingsError::at(&self.text, value.span().start, fault)
    }

    fn secret(&self, name: &Spanned<String>, env: Env<'_>) -> Result<String, SettingsError> {
        let key =
            env(name.get_ref()).map(|key| key.trim().to_owned()).filter(|key| !key.is_empty());
        key.ok_or_else(|| self.fault(name, EndpointError::unset(name.get_ref())))
    }

    /// The router that it describes, with `client` for every channel, and keys read through `env`.
    pub fn router<S: Clone>(
        &self,
        client: S,
        env: Env<'_>,
    ) -> Result<RouterBuilder<S>, SettingsError> {
        let file = &self.file;
        let mut router = Router::builder().caps(self.caps());
        for table in &file.channel {
            router = router.channel(self.channel(table, env)?, client.clone());
        }
        router = file.model.iter().map(model).fold(router, RouterBuilder::model);
        router = file.max_waiting.into_iter().fold(router, RouterBuilder::max_waiting);
        router = file.spill_after.iter().fold(router, |router, wait| router.spill_after(wait.0.0));
        router =
            file.max_latency.iter().fold(router, |router, bound| router.max_latency(bound.0.0));
        Ok(router.retry(|retry| {
            let retry =
                file.attempts.iter().fold(retry, |retry, count| retry.attempts(count.get()));
            let retry = file
                .timeout
                .iter()
                .fold(retry, |retry, it| retry.attempt_timeout(it.0.0).body_timeout(it.0.0));
            retry.deadline(file.deadline.as_ref().map(|deadline| deadline.0.0))
        }))
    }

    fn channel(&self, table: &ChannelTable, env: Env<'_>) -> Result<Channel, SettingsError> {
        let mut endpoint =
            Endpoint::new(table.url.get_ref()).map_err(|error| self.fault(&table.url, error))?;
        let variable = table.api_key_env.as_ref();
        let keyed = endpoint.key_from_env(variable.map(|name| name.get_ref().as_str()), env);
        endpoint = keyed.map_err(|error| self.fault(variable.unwrap_or(&table.url), error))?;
        endpoint = table.auth.iter().fold(endpoint, |endpoint, auth| endpoint.auth(auth.0));
        for (name, value) in &table.headers {
            endpoint =
                endpoint.header(name, value.get_ref()).map_err(|error| self.fault(value, error))?;
        }

        if let Some(name) = endpoint.missing_variable() {
            return Err(self.fault(&table.url, EndpointError::unset(name)));
        }

        let mut channel = Channel::new(&*table.name.get_ref().0, endpoint)
            .priority(table.priority)
            .caps(schema::caps(&table.max_spend, &table.max_daily_spend));
        channel = table
            .models
            .iter()
            .fold(channel, |it, models| it.models(models.iter().map(String::as_str)));
        channel =
            table.rename.iter().fold(channel, |it, (ours, theirs)| it.rename(&**ours, &**theirs));
        channel = table
            .prices
            .iter()
            .fold(channel, |it, (model, price)| it.price(&**model, price.into()));
        channel = table.quotas.iter().fold(channel, |it, quota| it.quota(quota.0.sliding_window()));
        channel = table.weight.iter().fold(channel, |it, weight| it.weight(weight.get()));
        Ok(table.concurrency.iter().fold(channel, |it, slots| it.concurrency(slots.get())))
    }

    /// The caps over all channels.
    pub fn caps(&self) -> Caps {
        schema::caps(&self.file.max_spend, &self.file.max_daily_spend)
    }

    /// The tenants, with their keys read through `env`.
    pub fn tenants(&self, env: Env<'_>) -> Result<Vec<TenantSettings>, SettingsError> {
        let mut tenants = Vec::<TenantSettings>::new();
        for table in &self.file.tenant {
            let (name, key) = (&*table.name.get_ref().0, self.gateway_key(&table.key_env, env)?);
            if let Some(other) =
                tenants.iter().find(|other| *other.name == *name || other.key == key)
            {
                let fault = format!("this tenant has the same name or key as {:?}", other.name);
                return Err(self.fault(&table.name, fault));
            }
            tenants.push(TenantSettings {
                name: name.into(),
                key,
                quotas: table.quotas.iter().map(|quota| quota.0.sliding_window()).collect(),
                max_priority: table.max_priority.as_ref().map_or(Priority::Normal, |it| it.0),
                tier: table.tier.as_ref().map(|tier| tier.0),
                caps: schema::caps(&table.max_spend, &table.max_daily_spend),
            });
        }
        Ok(tenants)
    }

    /// The key to a gateway's own pages, read through `env`.
    pub fn admin_key(&self, env: Env<'_>) -> Result<Option<String>, SettingsError> {
        self.file.admin_key_env.as_ref().map(|name| self.gateway_key(name, env)).transpose()
    }

    fn gateway_key(&self, name: &Spanned<String>, env: Env<'_>) -> Result<String, SettingsError> {
        let too_short = || {
            self.fault(
                name,
                format_args!("the key must have at least {SHORTEST_TENANT_KEY} characters"),
            )
        };
        Some(self.secret(name, env)?)
            .filter(|key| key.len() >= SHORTEST_TENANT_KEY)
            .ok_or_else(too_short)
    }

    /// The JSON with which a gateway answers when no channel can.
    pub fn fallback(&self) -> Option<&str> {
        self.file.fallback.as_deref()
    }
}

fn model(table: &ModelTable) -> ModelSpec {
    let mut model = ModelSpec::new(table.name.get_ref().as_str());
    model.tier = table.tier.as_ref().map(|tier| tier.0);
    model.price = table.price.as_ref().map(Into::into);
    model.max_output = table.max_output.unwrap_or(model.max_output);
    model.cheaper = table.cheaper.as_deref().map(Into::into);
    model
}
