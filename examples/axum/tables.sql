CREATE TABLE tenant (name text PRIMARY KEY);

-- A cursor follows this table, so it has an id and an indexed xid.
CREATE TABLE payment (
    id      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    xid     xid8 NOT NULL DEFAULT pg_current_xact_id(),
    account text NOT NULL,
    cents   bigint NOT NULL
);
CREATE INDEX ON payment (xid);

CREATE TABLE balance (account text PRIMARY KEY, cents bigint NOT NULL, projector text NOT NULL);

CREATE TABLE report (day date NOT NULL, requested boolean NOT NULL, large_accounts bigint NOT NULL);
