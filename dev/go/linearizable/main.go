// Checks with Porcupine that the history of one key, in the file that is named, is linearizable.
// It prints Ok, Illegal or Unknown.
package main

import (
	"encoding/json"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/anishathalye/porcupine"
)

// A call of a client, or a change of the tenant's gate.
type call struct {
	// get, put, swap, close or open. A put of "" is a delete.
	Kind string
	// What a get has read, or what is to be written.
	Value string
	// What a swap has to find.
	Expected string
	// done, missed (a swap that found another value), denied or unknown.
	Outcome    string
	Start, End int64
}

type state struct {
	value    string
	isClosed bool
}

// The states that can follow a call. There is none if the call cannot have ended as it did.
func step(before state, it call) []any {
	only := func(holds bool, after state) []any {
		if holds {
			return []any{after}
		}
		return nil
	}
	matches := it.Kind == "put" || before.value == it.Expected
	written := state{it.Value, false}
	switch {
	case it.Kind == "get":
		return only(before.value == it.Value, before)
	case it.Kind == "close" || it.Kind == "open":
		return []any{state{before.value, it.Kind == "close"}}
	case it.Outcome == "denied":
		return only(before.isClosed, before)
	case it.Outcome == "missed":
		return only(!before.isClosed && !matches, before)
	case it.Outcome == "done":
		return only(!before.isClosed && matches, written)
	default:
		return append(only(!before.isClosed && matches, written), before)
	}
}

func main() {
	text, err := os.ReadFile(os.Args[1])
	var calls []call
	if err == nil {
		err = json.Unmarshal(text, &calls)
	}
	if err != nil {
		log.Fatal(err)
	}
	history := make([]porcupine.Operation, len(calls))
	for index, it := range calls {
		history[index] = porcupine.Operation{Input: it, Call: it.Start, Return: it.End}
	}
	model := porcupine.NondeterministicModel{
		Init: func() []any { return []any{state{}} },
		Step: func(before, input, _ any) []any { return step(before.(state), input.(call)) },
	}
	fmt.Println(porcupine.CheckOperationsTimeout(model.ToModel(), history, time.Minute))
}
