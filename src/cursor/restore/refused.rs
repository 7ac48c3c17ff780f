//! Why a cursor will not go on from its checkpoint, and what the operator can do about it.

/// How an operator accepts the table as it stands.
const ACCEPT: &str = "suspend the cursor's row, call set_checkpoint with its checkpoint less the \
                      keys \"table\" and \"ids_went_back\", and resume it";

/// Names come quoted.
#[derive(Debug, thiserror::Error)]
pub(crate) enum CheckpointRefused {
    #[error(
        "the checkpoint is of {old}, not {new}; suspend the row, clear its checkpoint with \
         set_checkpoint(kind, key, NULL) and resume it"
    )]
    OtherTable { old: String, new: String },

    #[error(
        "the checkpoint is of {old}, but the config is of {new}, so rows would be lost or delivered \
         twice; put the config back, or change the shards with `pgfleet reshard`"
    )]
    OtherShard { old: String, new: String },

    #[error(
        "the filter has changed, and {table} has rows for the new one that the cursor has gone past. \
         Put the filter back, and declare another cursor for the new one. To skip those rows \
         instead, {ACCEPT}"
    )]
    OtherFilter { table: String },

    #[error(
        "{table} has taken the place of {old}, which has rows that the cursor has not delivered. To \
         deliver them, run: INSERT INTO {table} OVERRIDING SYSTEM VALUE SELECT * FROM {old} o WHERE \
         {condition}; To skip them, {ACCEPT}"
    )]
    Rotated { table: String, old: String, condition: String },

    #[error(
        "the cursor was declared in another cluster to start at the present, and never ran there; \
         suspend its row, call set_checkpoint with NULL to start now or with {{\"after_id\": N}} to \
         start above N, and resume it"
    )]
    DeclaredElsewhere,

    #[error(
        "the rows of {table} with ids from {low} to {high} include {rows} or more that the cursor has \
         not delivered: they came with an old transaction id, or their filter or shard column changed. \
         These were written last: SELECT {id} FROM {table} WHERE {id} BETWEEN {low} AND {high} ORDER \
         BY age(xmin) LIMIT {rows}; Give each one that is new the transaction id \
         pg_current_xact_id(). If others remain, {ACCEPT}"
    )]
    Surplus { table: String, id: String, low: i64, high: i64, rows: u64 },

    #[error(
        "rows of {table} have turned up behind this shard. If their shard column was changed, another \
         shard may have delivered them: to skip them, {ACCEPT}. If they were imported, they are new, so \
         run: {renew};"
    )]
    StrayOrMoved { table: String, id: i64, renew: String },

    #[error(
        "the row of {table} with id {id} may have come from another shard that has delivered it, as \
         a foreign key or a change of type has set its shard column. To deliver it and all like it, \
         perhaps for the second time, {ACCEPT}"
    )]
    NewOrMoved { table: String, id: i64 },

    #[error(
        "the ids of {table} have gone back below {id}, and the cursor would skip new rows; suspend its row, \
         call set_checkpoint with NULL to start over or with {{\"after_id\": N}} to go on above N, \
         and resume it. The sequence must stand at N or above. If no id was used twice, you can \
         instead set the sequence above every id so far, and then {ACCEPT}"
    )]
    IdsWentBack { table: String, id: i64 },

    #[error(
        "{part} has joined {table} with rows that the cursor may have delivered. If they were moved \
         there from the table's other parts, or delivered before, {ACCEPT}. Only if they are all new, \
         run: UPDATE {part} SET {xid} = pg_current_xact_id(); To deliver only some, update only \
         those first"
    )]
    PartJoined { table: String, part: String, xid: String },

    #[error(
        "{table} was restored or replaced, and the cursor cannot tell whether it has delivered \
         {rows} of the rows. To deliver them all, pause the table's writers and run: \
         UPDATE {table} SET {xid} = pg_current_xact_id() WHERE {condition}; To deliver only some \
         or none, update only those, and then {ACCEPT}"
    )]
    OldOrNew { table: String, xid: String, rows: i64, condition: String },

    #[error(
        "{table} was restored, and the cursor cannot tell whether {rows} of its rows are new or are \
         delivered ones that were updated. To deliver them all, pause the table's writers and run: \
         UPDATE {table} SET {xid} = pg_current_xact_id() WHERE {condition}; To deliver only some \
         or none, update only those. Then suspend the cursor's row, call set_checkpoint with its \
         checkpoint || '{{\"copies_up_to\": {last_xid}}}', and resume it"
    )]
    UpdatedOrNew { table: String, xid: String, rows: i64, condition: String, last_xid: u64 },

    #[error(
        "{table} was restored or replaced, and {rows} of its rows were inserted into it under ids \
         that the cursor has passed. If they are new, {ACCEPT}. If they are copies of delivered \
         rows, set the checkpoint to {{\"after_id\": {highest_id}}} instead"
    )]
    IdsUsedAgain { table: String, rows: i64, highest_id: i64 },
}
