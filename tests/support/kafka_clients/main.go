// The three Go clients of Kafka behind the commands that __init__.py describes.
//
// They keep their defaults, except that they count more attempts before they give up, so that an
// error reaches the test only if the library does not retry it.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
	"sync"

	"github.com/IBM/sarama"
	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"
)

const attempts = 1000

var (
	ctx     = context.Background()
	brokers []string
	opened  sync.Map
)

type producer func(topic string, values []string) error

type member struct {
	next   func() (string, error)
	commit func() error
}

type library struct {
	producer func() producer
	member   func(group, topic string) member
}

var libraries = map[string]library{
	"franz-go": {franzProducer, franzMember},
	"sarama":   {saramaProducer, saramaMember},
	"kafka-go": {kafkaGoProducer, kafkaGoMember},
}

func main() {
	brokers = strings.Split(os.Args[2], ",")
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		words := strings.Split(input.Text(), "\t")
		go func() {
			defer func() {
				if failure := recover(); failure != nil {
					fmt.Printf("%s\terror\t%q\n", words[0], fmt.Sprint(failure))
				}
			}()
			values := run(libraries[os.Args[1]], words[1], words[2:])
			fmt.Println(strings.Join(append([]string{words[0], "ok"}, values...), "\t"))
		}()
	}
}

func run(chosen library, command string, args []string) (values []string) {
	joined := func() member { return chosen.member(args[0], args[1]) }
	switch command {
	case "produce":
		check(once("", chosen.producer)(args[0], args[1:]))
	case "consume":
		for range must(strconv.Atoi(args[2])) {
			values = append(values, must(once(args[0], joined).next()))
		}
	case "commit":
		check(once(args[0], joined).commit())
	default:
		panic("no command " + command)
	}
	return values
}

func once[T any](name string, open func() T) T {
	value, _ := opened.LoadOrStore(name, sync.OnceValue(open))
	return value.(func() T)()
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func franz(options ...kgo.Opt) *kgo.Client {
	logger := kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelInfo, nil))
	return must(kgo.NewClient(append(options, kgo.SeedBrokers(brokers...), logger)...))
}

func franzProducer() producer {
	client := franz()
	return func(topic string, values []string) error {
		var records []*kgo.Record
		for _, value := range values {
			records = append(records, &kgo.Record{Topic: topic, Value: []byte(value)})
		}
		return client.ProduceSync(ctx, records...).FirstErr()
	}
}

func franzMember(group, topic string) member {
	client := franz(kgo.ConsumerGroup(group), kgo.ConsumeTopics(topic))
	next := func() (string, error) {
		for {
			fetches := client.PollRecords(ctx, 1)
			if err := fetches.Err(); err != nil {
				return "", err
			}
			for _, record := range fetches.Records() {
				return string(record.Value), nil
			}
		}
	}
	return member{next, func() error { return client.CommitUncommittedOffsets(ctx) }}
}

func saramaConfig() *sarama.Config {
	sarama.Logger = log.Default()
	config := sarama.NewConfig()
	config.Producer.Return.Successes = true
	config.Consumer.Return.Errors = true
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	config.Metadata.Retry.Max = attempts
	config.Producer.Retry.Max = attempts
	config.Consumer.Group.Rebalance.Retry.Max = attempts
	return config
}

func saramaProducer() producer {
	client := must(sarama.NewSyncProducer(brokers, saramaConfig()))
	return func(topic string, values []string) error {
		var messages []*sarama.ProducerMessage
		for _, value := range values {
			encoded := sarama.StringEncoder(value)
			messages = append(messages, &sarama.ProducerMessage{Topic: topic, Value: encoded})
		}
		return client.SendMessages(messages)
	}
}

type delivery struct {
	session sarama.ConsumerGroupSession
	message *sarama.ConsumerMessage
}

type handler chan delivery

func (handler) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (handler) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (h handler) ConsumeClaim(s sarama.ConsumerGroupSession, c sarama.ConsumerGroupClaim) error {
	for message := range c.Messages() {
		select {
		case h <- delivery{s, message}:
		case <-s.Context().Done():
			return nil
		}
	}
	return nil
}

func saramaMember(group, topic string) member {
	client := must(sarama.NewConsumerGroup(brokers, group, saramaConfig()))
	deliveries, failed := make(handler), make(chan error)
	go func() {
		for {
			if err := client.Consume(ctx, []string{topic}, deliveries); err != nil {
				failed <- err
			}
		}
	}()
	var last delivery
	next := func() (string, error) {
		select {
		case last = <-deliveries:
			last.session.MarkMessage(last.message, "")
			return string(last.message.Value), nil
		case err := <-failed:
			return "", err
		case err := <-client.Errors():
			return "", err
		}
	}
	return member{next, func() error { last.session.Commit(); return nil }}
}

func kafkaGoProducer() producer {
	// Without RequireAll a Writer asks for no acknowledgement.
	writer := &kafka.Writer{
		Addr: kafka.TCP(brokers...), RequiredAcks: kafka.RequireAll, MaxAttempts: attempts,
	}
	return func(topic string, values []string) error {
		var messages []kafka.Message
		for _, value := range values {
			messages = append(messages, kafka.Message{Topic: topic, Value: []byte(value)})
		}
		return writer.WriteMessages(ctx, messages...)
	}
}

func kafkaGoMember(group, topic string) member {
	reader := kafka.NewReader(kafka.ReaderConfig{
		Brokers: brokers, GroupID: group, Topic: topic, MaxAttempts: attempts,
		ErrorLogger: log.Default(),
	})
	var last kafka.Message
	next := func() (_ string, err error) {
		last, err = reader.FetchMessage(ctx)
		return string(last.Value), err
	}
	return member{next, func() error { return reader.CommitMessages(ctx, last) }}
}
