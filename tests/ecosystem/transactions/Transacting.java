import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.admin.AbortTransactionSpec;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Ends transactions in every way that Java's clients can, and prints what it then finds. */
public class Transacting {
    static final TopicPartition ORDERS = new TopicPartition("orders", 0);
    static String bootstrap;

    static KafkaProducer<String, String> producer() {
        Map<String, Object> config = Map.of("bootstrap.servers", bootstrap, "transactional.id", "app");
        var producer = new KafkaProducer<>(config, new StringSerializer(), new StringSerializer());
        producer.initTransactions();
        return producer;
    }

    static void begin(KafkaProducer<String, String> producer, String value) throws Exception {
        producer.beginTransaction();
        producer.send(new ProducerRecord<>("orders", 0, null, value)).get();
    }

    static void failToCommit(KafkaProducer<String, String> producer) {
        try {
            producer.commitTransaction();
        } catch (KafkaException error) {
            System.out.println(error.getClass().getSimpleName());
        }
        producer.close(Duration.ZERO);
    }

    public static void main(String[] arguments) throws Exception {
        bootstrap = arguments[0];
        Map<String, Object> config = Map.of(
            "bootstrap.servers", bootstrap, "group.id", "app", "enable.auto.commit", false,
            "isolation.level", "read_committed", "auto.offset.reset", "earliest");
        try (var admin = Admin.create(Map.<String, Object>of("bootstrap.servers", bootstrap));
             var consumer = new KafkaConsumer<>(config, new StringDeserializer(), new StringDeserializer())) {
            consumer.subscribe(List.of("orders"));
            var values = new ArrayList<String>();
            var producer = producer();
            begin(producer, "first");
            producer.commitTransaction();
            while (values.isEmpty()) {
                consumer.poll(Duration.ofMillis(100)).forEach(record -> values.add(record.value()));
            }
            for (int offset = 1; offset <= 2; offset++) {
                begin(producer, offset == 1 ? "second" : "aborted");
                producer.sendOffsetsToTransaction(
                    Map.of(ORDERS, new OffsetAndMetadata(offset)), consumer.groupMetadata());
                if (offset == 1) producer.commitTransaction(); else producer.abortTransaction();
            }
            var described = admin.describeTransactions(List.of("app")).description("app").get();
            System.out.println(described.state() + " at epoch " + described.producerEpoch());

            begin(producer, "replaced");
            var successor = producer();
            failToCommit(producer);
            begin(successor, "terminated");
            admin.forceTerminateTransaction("app").result().get();
            failToCommit(successor);

            producer = producer();
            begin(producer, "hanging");
            admin.listTransactions().all().get().forEach(each -> System.out.println(each.state()));
            var open = admin.describeProducers(List.of(ORDERS)).partitionResult(ORDERS).get()
                .activeProducers().get(0);
            System.out.println("open from " + open.currentTransactionStartOffset().getAsLong());
            admin.abortTransaction(new AbortTransactionSpec(
                ORDERS, open.producerId(), (short) open.producerEpoch(), 0)).all().get();
            failToCommit(producer);

            long end = consumer.endOffsets(List.of(ORDERS)).get(ORDERS);
            while (consumer.position(ORDERS) < end) {
                consumer.poll(Duration.ofMillis(100)).forEach(record -> values.add(record.value()));
            }
            long committed = consumer.committed(java.util.Set.of(ORDERS)).get(ORDERS).offset();
            System.out.println(values + " up to " + end + ", committed " + committed);
        }
    }
}
