/*
 * Commit and abort, as api/transactions.py, transactions/sql/steps.py and metadata/log/ do them.
 *
 * Each d_step is one transaction of the metadata store, or one statement of a reader. Producers
 * speak KIP-890, so an epoch names a transaction. The network may deliver a batch at any time, even
 * after its producer has given up on it. The sweeper stands for a timeout and for a new producer.
 *
 * -DNO_EPOCH_CHECK takes the check out of the commit of appends.
 * -DEARLY_RELEASE lets the stable offset pass an aborted transaction before its entries are gone.
 * -DENTRIES_FIRST has a reader load the entries before the bounds.
 */
#define LOGS 2
#define EPOCHS 2
#define SLOTS 4 /* Offsets in a log. */
#define NONE 255
#define AT(log, offset) entry[(log) * SLOTS + (offset)]
#define SENT(e, log) network[(e) * LOGS + (log)]

mtype = { IDLE, ONGOING, ABORTING, COMMITTED, ABORTED, FLYING, STORED, REFUSED };

/* The metadata store. */
mtype state = IDLE;
byte epoch;
byte entry[LOGS * SLOTS] = NONE; /* The epoch in which the batch at an offset was sent. */
byte end[LOGS];
byte open[LOGS] = NONE;
byte staged = NONE, group = NONE; /* The epoch whose offsets these are. */

/* What really happened, for the assertions. */
mtype outcome[EPOCHS];
mtype network[EPOCHS * LOGS];

inline decide(how) {
    outcome[epoch] = how;
    epoch++;
    if
    :: how == COMMITTED ->
        /* Nothing is torn: both records and the offsets become visible in this one step. */
        assert(open[0] != NONE && open[1] != NONE && staged == epoch - 1);
        group = staged; open[0] = NONE; open[1] = NONE; state = IDLE
    :: else -> state = ABORTING
    fi;
    staged = NONE
}

active proctype producer() {
    byte mine;
    do
    :: atomic { epoch < EPOCHS && state != ABORTING ->
            mine = epoch; SENT(mine, 0) = FLYING; SENT(mine, 1) = FLYING };
        d_step {
            if
            :: mine == epoch -> state = ONGOING; staged = mine
            :: else -> skip
            fi
        };
        if
        :: d_step { mine == epoch && SENT(mine, 0) == STORED && SENT(mine, 1) == STORED ->
                decide(COMMITTED) }
        :: d_step { mine == epoch -> decide(ABORTED) }
        :: mine != epoch -> skip /* It was fenced. */
        fi
    :: epoch == EPOCHS -> break
    od
}

/* One for each batch: the commit of appends that takes it. */
active [EPOCHS * LOGS] proctype broker() {
    byte sent = (_pid - 1) / LOGS, log = (_pid - 1) % LOGS;
end_unsent:
    d_step { SENT(sent, log) == FLYING && state != ABORTING ->
        if
#ifndef NO_EPOCH_CHECK
        :: sent != epoch -> SENT(sent, log) = REFUSED
#endif
        :: epoch == EPOCHS -> SENT(sent, log) = REFUSED
        :: else ->
            state = ONGOING;
            open[log] = (open[log] == NONE -> end[log] : open[log]);
            AT(log, end[log]) = sent; end[log]++;
            SENT(sent, log) = STORED
        fi
    }
}

active proctype sweeper() {
end_idle:
    do
    :: d_step { state == ONGOING -> decide(ABORTED) }
    od
}

/* The steps of an abort, which any broker may take, however long after the last. */
inline abort_some(log) {
#ifdef EARLY_RELEASE
    open[log] = NONE
#else
    if
    :: open[log] + done[log] < end[log] -> AT(log, open[log] + done[log]) = NONE; done[log]++
    :: else -> open[log] = NONE; done[log] = 0
    fi
#endif
}

active proctype aborter() {
    byte done[LOGS];
end_idle:
    do
    :: d_step { state == ABORTING && open[0] != NONE -> abort_some(0) }
    :: d_step { state == ABORTING && open[1] != NONE -> abort_some(1) }
    :: d_step { state == ABORTING && open[0] == NONE && open[1] == NONE -> state = IDLE }
    od
}

/* A fetch with read_committed, which takes two statements. The logs are alike, so it reads one. */
active proctype reader() {
    byte stable, offset, seen[SLOTS], e, count;
#ifndef ENTRIES_FIRST
    d_step { stable = (open[0] == NONE -> end[0] : open[0]) };
#endif
    d_step { for (offset : 0 .. SLOTS - 1) { seen[offset] = AT(0, offset) }; offset = 0 };
#ifdef ENTRIES_FIRST
    d_step { stable = (open[0] == NONE -> end[0] : open[0]) };
#endif
    d_step {
        for (offset : 0 .. SLOTS - 1) {
            /* It gets no record that is aborted or undecided, and passes over none that stays. */
            assert(offset >= stable || seen[offset] == NONE || outcome[seen[offset]] == COMMITTED);
            assert(offset >= stable || seen[offset] == AT(0, offset))
        };
        /* A committed transaction's record is there exactly once. */
        for (e : 0 .. EPOCHS - 1) {
            count = 0;
            for (offset : 0 .. SLOTS - 1) { count = count + (AT(0, offset) == e) };
            assert(outcome[e] != COMMITTED || count == 1)
        };
        assert(group == NONE || outcome[group] == COMMITTED)
    }
}
