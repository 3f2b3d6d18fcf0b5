-- Times are milliseconds since the epoch.

CREATE TABLE jobs (
    number INTEGER PRIMARY KEY, -- Its order of arrival.
    id TEXT NOT NULL UNIQUE,
    hash TEXT NOT NULL, -- Of its payload.
    size INTEGER NOT NULL,
    priority INTEGER NOT NULL,
    enqueued INTEGER NOT NULL,
    expires INTEGER,
    state INTEGER NOT NULL, -- 0 ready, 1 delayed, 2 leased, 3 completed, 4 dead.
    due INTEGER, -- When it expires, is ready, loses its lease or is deleted.
    token INTEGER NOT NULL,
    attempts INTEGER NOT NULL,
    lost_leases INTEGER NOT NULL,
    errors TEXT NOT NULL, -- JSON.
    kind TEXT -- Of a dead letter's last error.
);
CREATE INDEX ready ON jobs (priority) WHERE state = 0;
CREATE INDEX due ON jobs (due) WHERE due IS NOT NULL;
CREATE INDEX dead ON jobs (kind) WHERE state = 4;

-- A job's payload, and then its result. Apart, so that a change of state does not rewrite it.
CREATE TABLE texts (number INTEGER PRIMARY KEY, text TEXT NOT NULL);

-- One row of JSON, so that nothing has to be counted.
CREATE TABLE counts (counts TEXT NOT NULL);
INSERT INTO counts VALUES ('{}');
